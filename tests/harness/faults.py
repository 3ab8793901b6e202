"""The example under planned kills (see scripts/faulty.py), and what its journal must show."""

import json

from harness import EXAMPLE, SCRIPTS

BATCH, CONTEXT, EPOCH = 16, 16, 5  # steps in an epoch


def small_example(folder, steps):
    """The example with dropout, on a text that makes an epoch of five steps, the last of them padded."""
    text = folder / "text.txt"
    text.write_bytes(EXAMPLE.read_bytes()[: CONTEXT * (BATCH * EPOCH - 3) + 1])
    return [EXAMPLE, f"--steps={steps}", f"--text={text}", f"--batch={BATCH}", f"--context={CONTEXT}", "--layers=1"]


def with_kills(folder, plan, script):
    (folder / "journal").mkdir()
    return [SCRIPTS / "faulty.py", folder / "journal", json.dumps(plan), *script]


def check_journal(folder, plan, ranks):
    """Each kill fired, and all ranks then resumed from memory at the newest step that every one had saved."""

    def noted(attempt, rank, word):
        lines = (folder / f"journal/{attempt}-{rank}.txt").read_text().splitlines()
        return [line.split()[1:] for line in lines if line.startswith(word + " ")]

    def reached_by_all(attempt, word):
        return min(int((noted(attempt, r, "loaded") + noted(attempt, r, word))[-1][0]) for r in range(ranks))

    assert len(list((folder / "journal").iterdir())) == ranks * (len(plan) + 1), "one restart for each kill"
    resumed = []
    for attempt, fault in enumerate(plan):
        assert noted(attempt, fault["rank"], "killed") == [["copy" if fault["when"] == "copy" else "timer"]]
        ((step, source),) = {tuple(noted(attempt + 1, rank, "loaded")[0]) for rank in range(ranks)}
        assert source == "memory"
        # A save that was sealed, but had not yet returned, counts too.
        assert reached_by_all(attempt, "saved") <= int(step) <= reached_by_all(attempt, "saving")
        if fault["when"] == "copy":
            assert int(step) == fault["step"] - 1
        resumed.append(int(step))
    return resumed
