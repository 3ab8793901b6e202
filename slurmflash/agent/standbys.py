"""One local rank's standbys, as its agent sees them: what its workers import, and where the next one comes from.

A worker is forked from the first of these that is there and accepts it: the standby at the script's restart point,
the standby that has imported what the rank's workers import, and the parent of all workers (`proc/standby.py`).
"""

import contextlib
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from msgspec import Struct, convert, to_builtins

from slurmflash.events import Emit
from slurmflash.proc import modules
from slurmflash.proc.child import Job, pair, receive, send
from slurmflash.proc.output import Pump
from slurmflash.proc.spawner import Child, Spawner

_WORTHWHILE_S = 0.25  # imports that take less get no standby
_ANSWER_S = 20  # for a standby to fork a worker, beside its imports
_MOST_DEATHS = 3  # in a row, of a standby that is killed before it is ready
_MOST_IMPORTS = 300


class Import(Struct, frozen=True):
    name: str
    seconds: float
    inputs: dict[str, str | None]  # those that the script had changed by then (`proc/effects.py`)
    patches: list[tuple[str, str]]  # the attributes of other modules that it had replaced


class Standby:
    """The agent's end of one standby process. `changed` is called once it is ready, and once it has gone."""

    def __init__(self, line: socket.socket, changed: Callable[["Standby"], None], like: Job) -> None:
        self.like = like  # the job that it has prepared for
        self.sent: list[Import] = []
        self.files: modules.Stamps = {}  # that it has run, if it suits any rank
        self.ready: dict[str, Any] = {}
        self.importing = self.failure = ""
        self.gone = self.used_up = False
        self.child: Child | None = None
        self._line = line
        self._next: socket.socket | None = None  # to the worker that it has forked ahead
        self._lock = threading.Lock()
        threading.Thread(target=self._listen, args=(changed,), name="standby", daemon=True).start()

    def add(self, imports: list[Import]) -> None:
        self.sent, self.ready = self.sent + imports, {}
        self._forget_worker()
        send(self._line, {"imports": to_builtins(imports)})

    def fork_ahead(self) -> None:
        with self._lock:
            if not self._next:
                self._next, theirs = pair()
                with theirs:
                    send(self._line, {"fork": True}, theirs.fileno())

    def offer(self, job: Job) -> tuple[int, socket.socket] | str:
        """The pid and socket of a worker for this job, or why there is none. It waits for imports to end."""
        for _ in range(2):  # the worker that was forked ahead may have been killed
            self.fork_ahead()
            with self._lock:
                line, self._next = self._next, None
            if line:
                line.settimeout(_ANSWER_S + (0 if self.ready else 10 * sum(one.seconds for one in self.sent)))
                send(line, job)
                try:
                    answer, _ = receive(line)
                except TimeoutError:
                    answer = {"refusal": "the standby does not answer"}
                if answer and not answer["refusal"]:
                    self.used_up = answer["last"]
                    line.settimeout(None)
                    return answer["pid"], line
                line.close()
                if answer:
                    return str(answer["refusal"])
        return "the standby has gone"

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_RDWR)
        self._forget_worker()

    def _forget_worker(self) -> None:
        with self._lock:
            if self._next:
                self._next.close()
            self._next = None

    def _listen(self, changed: Callable[["Standby"], None]) -> None:
        while message := receive(self._line)[0]:
            if message["event"] == "importing":
                self.importing = message["name"]
            elif message["event"] == "failed":
                self.failure = message["why"]
            elif message["count"] == len(self.sent):
                self.ready = message
                changed(self)
        self.gone = True
        changed(self)
        self._line.close()


class RankStandbys:
    """Its methods are called from the agent's loop, and from the threads that hear workers and standbys."""

    def __init__(self, spawner: Spawner, local_rank: int, memory: int, dropped: dict[str, str], emit: Emit) -> None:
        self.imports: dict[str, Import] = {}  # by name, in the order in which a worker has made them
        self.edition = 0  # counts the times that they were learned anew
        self.sources: modules.Stamps = {}  # the user's files that ask for them, as they were when first read
        self.read: set[str] = set()  # the inputs that any of them reads
        self.set_up_files: modules.Stamps = {}  # of the code above a restart point that suits any rank
        self.began: tuple[str, str] | None = None  # how the newest worker was started, and why not faster
        self.heard = 0.0  # when it last imported something
        self.job: Job = {}
        self._spawner = spawner
        self._local_rank = local_rank
        self._memory = memory
        self._dropped = dropped  # the names that no rank of the node imports ahead, and why
        self._emit = emit
        self._importer: Standby | None = None
        self._point: Standby | None = None
        self._ahead: Child | None = None  # runs the script up to its restart point
        self._ran_ahead = False  # for these `set_up_files`
        self._differed: set[str] = set()
        self._unlike_cold: Job | None = None  # of a worker that has kept a module which did not suit it
        self._cold = ""  # why the parent's own imports do not suit the script
        self._deaths = 0
        self._lock = threading.RLock()

    @property
    def has_restart_point(self) -> bool:
        return self._point is not None

    def spawn(self, job: Job) -> Child:
        with self._lock:
            self.job = job = job | {"learn": bool(self._memory), "cold": self._cold}
            self.began, self.heard = None, time.monotonic()
            if self._importer and not self._importer.ready and not _same_place(self._importer.like, job):
                self._end(self._importer)
            self._import_ahead(job, _WORTHWHILE_S)  # which this worker would otherwise do, for itself alone
            child, start = self._spawner.announce()
            child.listener = lambda message, descriptors: self._hear(job, message, descriptors)
            if self._point or self._importer or self._ahead:
                threading.Thread(target=self._offer, args=(job, start), name="standby-start", daemon=True).start()
            else:
                start(job, None)
            return child

    def fill(self, like: Job) -> None:
        """Has the imports made that are worth it, and the next worker forked ahead."""
        with self._lock:
            if not self._importer or self._importer.ready:
                self._import_ahead(like, _WORTHWHILE_S / (10 if self._importer else 1))
            if (standby := self._point or self._importer) and standby.ready:
                standby.fork_ahead()

    def take_over(self, imports: list[Import], sources: modules.Stamps, set_up_files: modules.Stamps) -> None:
        """What another node or an earlier job has learned."""
        with self._lock:
            if any(self.sources.get(path, stamp) != stamp for path, stamp in sources.items()):
                self.forget_code()
            self.imports = {one.name: one for one in imports} | self.imports
            self.sources = sources | self.sources
            self.set_up_files, self._ran_ahead = set_up_files, False

    def run_ahead(self, job: Job, show: Callable[[bytes], None]) -> None:
        """On a spare: runs the script up to its restart point, if it is the very code that has reached one before."""
        with self._lock:
            files, self._ran_ahead = {} if self._ran_ahead else self.set_up_files, True
            if files and self._point and self._point.files != files:
                self._end(self._point)
            if files and self._memory and not (self._point or self._ahead or modules.changed(files)):
                job = job | {"learn": True, "cold": self._cold, "ahead": True}
                self._ahead, start = self._spawner.announce()
                self._ahead.listener = lambda message, descriptors: self._hear(job, message, descriptors)
                start(job, None)
                Pump(self._ahead.output, None, show)

    def forget_restart_point(self) -> None:
        with self._lock:
            self._end(self._point)
            if self._ahead:
                self._spawner.signal([self._ahead], signal.SIGKILL)

    def forget_code(self) -> None:
        """Other code may no longer import a package that has patched the standby's other modules."""
        with self._lock:
            self.close()
            self.imports, self.sources, self.set_up_files, self.edition = {}, {}, {}, self.edition + 1

    def note_early_failure(self) -> None:
        """The attempt has failed before this rank's first step. An earlier worker may have spoiled what it shares
        with the restart point, such as a temporary folder or a lock."""
        with self._lock:
            if self._point and self.began and self.began[0] == "restart_point":
                self.forget_restart_point()
                self._emit("warning", "workers failed between restart_point() and a step, so they start from the top")

    def close(self) -> None:
        self.forget_restart_point()
        self._end(self._importer)

    def poll(self) -> None:
        with self._lock:
            if self._ahead and self._ahead.status is not None:
                if self._ahead.status > 0:
                    self._emit("warning", f"the script failed on its way to restart_point(): {self._ahead.summary}")
                self._ahead = None

    def _import_ahead(self, like: Job, least_s: float) -> None:
        if self._point or self._ahead or not self._memory or self._deaths >= _MOST_DEATHS:
            return self._end(self._importer)
        sent = self._importer.sent if self._importer else []
        missing = [one for one in self.imports.values() if one not in sent and not self._is_dropped(one.name)]
        if sum(one.seconds for one in missing) >= least_s:
            if self._importer and not self._importer.ready.get("forks", True):  # it has become the next worker
                self._end(self._importer)
                missing = sent + missing
            self._importer = self._importer or self._start_importer(like)
            self._importer.add(missing)

    def _offer(self, job: Job, start: Callable[[Job, socket.socket | None], None]) -> None:
        if ahead := self._ahead:  # it is nearer to the restart point than a new worker would be
            deadline = time.monotonic() + _ANSWER_S
            while ahead.status is None and not self._point and time.monotonic() < deadline:
                time.sleep(0.02)
            if not self._point:
                self.forget_restart_point()
        why = ""
        for standby, how in ((self._point, "restart_point"), (self._importer, "standby")):
            if standby:
                if isinstance(answer := standby.offer(job), str):
                    why = why or answer
                    if not standby.gone:
                        self._end(standby)
                    continue
                if standby.used_up:
                    self._end(standby)
                with answer[1] as line:
                    return start(job | {"pid": answer[0], "how": how, "why": why}, line)
        start(job | {"why": why}, None)

    def _hear(self, job: Job, message: dict[str, Any], descriptors: list[int]) -> None:
        with self._lock:
            match message["event"]:
                case "began":
                    self.began = (message["how"], message["why"])
                    if message["how"] == "cold" and "torch" not in self.imports:  # the parent's imports do not suit
                        self._end(self._importer)
                case "sources":
                    self.sources = message["files"] | self.sources
                case "importing":
                    self.heard = math.inf
                case "imported":
                    self.heard = time.monotonic()
                    if message["entry"] and len(self.imports) < _MOST_IMPORTS:
                        self.imports.setdefault(message["entry"]["name"], convert(message["entry"], Import))
                case "differs":
                    self._unlike_cold = job if message["obstacle"] else None
                    self._note_difference(message)
                case "restart_point" if message["obstacle"]:
                    self._emit(
                        "warning", f"restart_point() has no effect, as {message['obstacle']}. Move it above that"
                    )
                case "restart_point":
                    self._end(self._point)
                    self._point = Standby(socket.socket(fileno=descriptors.pop()), self._changed, job)
                    self.set_up_files = self._point.files = message["files"]
                    if not self._memory or job is self._unlike_cold:
                        self._end(self._point)
        for descriptor in descriptors:
            os.close(descriptor)

    def _note_difference(self, message: dict[str, Any]) -> None:
        """The list is learned anew. An import that differs a second time would do so at every start."""
        if message["obstacle"]:
            going_on = f"It keeps the module as it is until the next restart, as {message['obstacle']}"
            self._emit("warning", f"a worker's start was not like a cold one: {message['why']}. {going_on}")
        if message["entry"] in self._differed:
            self._drop(message["entry"], message["why"])
        if self._importer or self._point:
            self._differed.add(message["entry"])
        self._cold = self._cold if message["learned"] else message["why"]
        self._end(self._importer)
        self._end(self._point)  # it has the same module
        self.imports, self.edition = {}, self.edition + 1

    def _start_importer(self, like: Job) -> Standby:
        ours, theirs = pair()
        title = f"slurmflash: standby of local rank {self._local_rank}"
        job = {"kind": "standby", "target": "", "args": [], "env": {}, "title": title, "memory": self._memory}
        cold = "torch" in self.imports  # a worker has had to import it, so the parent's is of no use
        standby = Standby(ours, self._changed, like)
        with theirs:
            standby.child = self._spawner.spawn(job | {"like": like, "cold": cold}, theirs)
        Pump(standby.child.output, None, None)
        return standby

    def _changed(self, standby: Standby) -> None:
        deadline = time.monotonic() + 1
        while standby.gone and standby.child and standby.child.status is None and time.monotonic() < deadline:
            time.sleep(0.01)  # for its exit status
        with self._lock:
            if standby not in (self._point, self._importer) or self._spawner.closed:
                return
            at_point, child = standby is self._point, standby.child
            if not standby.gone:
                self._deaths = 0
                self.read |= set(standby.ready["read"])
                facts = {"local_rank": self._local_rank, "restart_point": at_point, "forks": standby.ready["forks"]}
                self._emit(
                    "standby", **facts, imports=[one.name for one in standby.sent], bytes=standby.ready["memory"]
                )
                return
            self._end(standby)
            if at_point and standby.failure:
                self._emit("warning", f"restart_point() has no effect, as {standby.failure}. Move it further up")
            elif standby.failure:
                self._drop(standby.importing, standby.failure)
            elif child and standby.importing and child.status != -signal.SIGKILL:
                hung = child.status == -signal.SIGALRM
                self._drop(standby.importing, "it hangs" if hung else f"it exits ({child.summary or 'exit status 0'})")
            elif not (child and child.orphaned):
                self._deaths += 1
                how = f": {child.summary}" if child and child.summary else ""
                self._emit("warning", f"the standby of local rank {self._local_rank} died{how}")

    def _end(self, standby: Standby | None) -> None:
        with self._lock:
            self._point = None if standby is self._point else self._point
            self._importer = None if standby is self._importer else self._importer
            if standby:
                standby.close()
                if standby.child and not standby.used_up:
                    self._spawner.signal([standby.child], signal.SIGKILL)

    def _drop(self, name: str, why: str) -> None:
        if not self._is_dropped(name):
            self._dropped[name] = why
            self._emit("warning", f"{name} is no longer imported ahead, so restarts are slower: {why}")

    def _is_dropped(self, name: str) -> bool:
        return any(f"{name}.".startswith(f"{dropped}.") for dropped in list(self._dropped))


def _same_place(first: Job, second: Job) -> bool:
    return all(first["env"].get(name) == second["env"].get(name) for name in ("RANK", "WORLD_SIZE"))
