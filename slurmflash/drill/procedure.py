"""The steps of a drill: two undisturbed runs, one with faults, and what they show."""

from collections.abc import Callable
from dataclasses import dataclass, field

from slurmflash.drill import compare
from slurmflash.drill.compare import Difference
from slurmflash.drill.plan import FAULTS, FEWEST_SAVES, DrillPlan, Fault, marks
from slurmflash.drill.workspace import JobResult, Workspace
from slurmflash.errors import SlurmflashError
from slurmflash.report.status import RunReader

FROZEN_S = 5
_CALM = ["worker.max_restarts=0"]
_DISTURBED = [f"worker.max_restarts={len(FAULTS)}", f"hang.look_after={FROZEN_S}"]


@dataclass
class Recovery:
    fault: Fault
    step: int
    rank: int
    node: str = ""  # empty if the run did not get that far
    worked: bool = False
    seconds: float | None = None  # until the job was at the same point again
    detection: float | None = None
    resumed: int | None = None
    source: str = ""


@dataclass
class DrillResult:
    recoveries: list[Recovery]
    trouble: str = ""  # why the disturbed run did not come to its end
    step: int | None = None  # the last one compared: the first with differences, if there are any
    keys: int = 0
    differences: list[Difference] = field(default_factory=list)  # the disturbed run's value comes first
    unsteady: list[str] = field(default_factory=list)  # keys that differ between the undisturbed runs
    passed: bool = False
    folder: str = ""  # where the runs are kept


def run_drill(workspace: Workspace, saves: int, say: Callable[[str], None]) -> DrillResult:
    say(f"1/3: an undisturbed run, up to its save number {saves}")
    first = _calm(workspace, "calm-1", DrillPlan(numbers=marks(saves)))
    saved = sorted({note.step for note in first.notes})
    if len(saved) < FEWEST_SAVES:
        raise SlurmflashError(
            f"the script saved {len(saved)} times through a Checkpointer, and a drill needs {FEWEST_SAVES} saves"
        )
    steps = tuple(saved[number - 1] for number in marks(min(saves, len(saved))))
    if len(saved) < saves:
        say(f"     the script ends after {len(saved)} saves; once more, to commit other steps")
        first = _calm(workspace, "calm-1-again", DrillPlan(steps=steps))
    say("2/3: the same again, to see whether two runs agree")
    second = _calm(workspace, "calm-2", DrillPlan(steps=steps))
    say("3/3: the same with a killed worker, a killed agent and a frozen rank")
    victim = max(note.rank for note in first.notes)
    disturbed = workspace.run_job("disturbed", DrillPlan(steps=steps, victim=victim), _DISTURBED)

    verdict = DrillResult(_recoveries(disturbed, steps, victim), disturbed.trouble)
    # Each mark is the first save after a restart, where what was forgotten has had the least time to spread.
    for step in () if disturbed.trouble else steps:
        one, two, ours = (compare.fingerprints(result.notes[0].folder, step) for result in (first, second, disturbed))
        unsteady = dict.fromkeys([*verdict.unsteady, *(it.key for it in compare.differences(one, two))])
        verdict.step, verdict.keys, verdict.unsteady = step, len(one), [*unsteady]
        verdict.differences = [it for it in compare.differences(ours, one) if it.key not in unsteady]
        if verdict.differences:
            break
    verdict.passed = all(it.worked for it in verdict.recoveries) and not (verdict.trouble or verdict.differences)
    return verdict


def _calm(workspace: Workspace, name: str, plan: DrillPlan) -> JobResult:
    if (result := workspace.run_job(name, plan, _CALM)).trouble:
        raise SlurmflashError(f"without any fault, {result.trouble}")
    return result


def _recoveries(result: JobResult, steps: tuple[int, ...], victim: int) -> list[Recovery]:
    run = RunReader(result.store)
    if result.notes:
        run.look()
    incidents = {incident.attempt: incident for incident in run.incidents}
    found = []
    for fault, step in zip(FAULTS, steps, strict=False):
        found.append(recovery := Recovery(fault, step, victim))
        own = [note for note in result.notes if (note.step, note.rank) == (step, victim)]
        if not (strike := next((note for note in own if note.what == "strike"), None)):
            continue
        recovery.node = strike.node
        if (incident := incidents.get(strike.attempt)) and incident.time > strike.time:
            recovery.detection = incident.time - strike.time
        if again := next((note for note in own if note.attempt > strike.attempt), None):
            recovery.resumed, recovery.source = again.resumed, again.source
            recovery.seconds, recovery.worked = again.time - strike.time, again.resumed is not None
    return found
