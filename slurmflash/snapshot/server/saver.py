"""The checkpoint server of a node that has no agent, under torchrun or plain python. The first worker starts it.

It outlives its workers for as long as it takes to persist their newest whole step. After a crash it leaves
the slots in place, for the restarted workers to resume from.
"""

import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

import filelock

from slurmflash.errors import PeerError, SlurmflashError, UsageError
from slurmflash.net.address import listen
from slurmflash.net.server import remote
from slurmflash.proc.limits import raise_file_limit
from slurmflash.snapshot.format.model import Peer, SessionKey
from slurmflash.snapshot.memory.home import Home
from slurmflash.snapshot.server.cache import LocalCache
from slurmflash.snapshot.server.checkpoint_server import CheckpointServer
from slurmflash.snapshot.server.messages import AttachSaver, CloseSaver, EnterWorld
from slurmflash.snapshot.server.worker_service import WorkerService

_FIRST_WORKER_S = 60
_HANDOVER_S = 2  # the hang-up of a dead worker may arrive after its successor
_PROBE_S = 5


class Saver:
    def __init__(self, home: Home, name: str) -> None:
        self.changed = threading.Condition()
        self.server = CheckpointServer(home, name, _say, self._notify)
        self.workers = 0
        self.crashed = False
        self.ending = False
        self._attached = 0  # workers ever
        self._news = False  # since `run` last looked
        self._home = home
        self._node: Peer | None = None

    def attach(self, token: str, address: str) -> Peer | None:
        with self.changed:
            if token != self.server.peers.token:
                if not self.changed.wait_for(lambda: not self.workers or token == self.server.peers.token, _HANDOVER_S):
                    return None
            if self.ending:
                raise PeerError("the saver is ending")  # the worker then starts another
            if token != self.server.peers.token:
                self.server.new_job(token)
                self.crashed = False
            if self._node is None or self._node.address != address:
                listener = listen(address)
                self.server.serve_peers(listener)
                self._node = Peer(name=self.server.name, address=address, port=listener.getsockname()[1])
            self.workers += 1
            self._attached += 1
            self.changed.notify_all()
            return self._node

    def detach(self, *, crashed: bool) -> None:
        with self.changed:
            self.workers -= 1
            self.crashed |= crashed
            self._notify()

    def run(self) -> None:
        self.server.serve_workers(lambda: SaverService(self))
        self._home.sweep()
        with self.changed:
            self.changed.wait_for(lambda: self._node, _FIRST_WORKER_S)
        idle_since = time.monotonic()
        while not self.ending:
            # Without the lock: this asks the coordinator, which may itself be waiting to notify us.
            attached, was_busy = self._attached, self.workers
            done = not was_busy and self._done(time.monotonic() - idle_since)
            with self.changed:
                self.ending = done and attached == self._attached
                if not (self.ending or self._news):
                    self.changed.wait(_PROBE_S)
                self._news = False
            if was_busy:
                idle_since = time.monotonic()
        self.server.close()
        statuses = [cache.session.status for cache in self.server.caches() if cache.session]
        safe = all(status and status.over and not status.failure for status in statuses)
        for cache in self.server.caches() if safe and self.crashed else ():
            if cache.session:
                cache.pool.mark_stored()
        self._home.leave(keep_slots=self.crashed or not safe)

    def _done(self, idle: float) -> bool:
        """Other nodes may need our slots until the coordinator says that the session is over."""
        for cache in self.server.caches():
            session, settings = cache.session, cache.pool.settings
            if session and session.status and not session.status.over:
                persisting = session.status.settled < session.status.seen
                if idle < (settings.timeout if persisting else settings.saver_timeout) and (
                    idle < _PROBE_S or _answers(cache, session.key)
                ):
                    return False
        return True

    def _notify(self) -> None:
        with self.changed:
            self._news = True
            self.changed.notify_all()


class SaverService(WorkerService):
    def __init__(self, saver: Saver) -> None:
        super().__init__(saver.server)
        self._saver = saver
        self._attached = False
        self._closed = False

    @remote
    def attach(self, request: AttachSaver) -> Peer | None:
        node = self._saver.attach(request.token, request.address)
        self._attached = node is not None
        return node

    @remote
    def enter(self, request: EnterWorld) -> None:
        with self._saver.changed:
            if request.world.generation > self._server.peers.world.generation:
                self._server.enter(request.world)

    @remote
    def close(self, _: CloseSaver) -> None:
        self._closed = True

    def disconnected(self) -> None:
        super().disconnected()
        if self._attached:
            self._saver.detach(crashed=not self._closed)


def _answers(cache: LocalCache, key: SessionKey) -> bool:
    try:
        cache.probe(key)
    except SlurmflashError:
        return False
    return True


def _say(kind: str, text: str = "", /, **fields: Any) -> None:
    if text:
        try:
            os.write(2, f"[slurmflash] {text}\n".encode(errors="replace"))
        except OSError:
            return  # whoever read the workers' output has gone, and persisting goes on


def _crash(hook: threading.ExceptHookArgs) -> None:
    """A saver with a dead thread would leave its workers waiting. They notice one that has ended."""
    _say("error", f"the saver crashed: {''.join(traceback.format_exception(hook.exc_value))}")
    os._exit(1)


def main() -> int:
    # Slurm and terminals signal every process of a job, which is just when there is most to persist.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    raise_file_limit()
    threading.excepthook = _crash
    try:
        home = Home(Path(sys.argv[1]))
    except filelock.Timeout:
        return 0  # another worker's saver was first
    except UsageError as error:
        if isinstance(error.__context__, FileNotFoundError) and os.access(Path(sys.argv[1]).parent, os.W_OK):
            return 0  # that saver has ended and removed the folder meanwhile; a worker that needs one starts another
        _say("error", str(error))
        return 2
    Saver(home, sys.argv[2]).run()
    return 0


if __name__ == "__main__":
    os._exit(main())  # threads may be stuck in storage that hangs
