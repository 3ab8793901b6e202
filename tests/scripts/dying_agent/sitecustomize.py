"""On PYTHONPATH, this kills the process that writes checkpoints: DIE_AT="replace done-" is at that call and name.

It lets one commit go by first, so that there is something to lose.
"""

import os
import signal

_verb, _part = os.environ["DIE_AT"].split()
_commits = []


def _watch(verb, real):
    def call(*paths, **options):
        path = str(paths[-1])
        if "/checkpoints/step-" in path:
            if _commits and verb == _verb and _part in path:
                os.write(2, f"dying at {_verb} {_part}\n".encode())
                os.kill(os.getpid(), signal.SIGKILL)
            if verb == "link" and "commit-" in path:
                _commits.append(path)
        return real(*paths, **options)

    setattr(os, verb, call)


for _name in ("replace", "link", "unlink"):
    _watch(_name, getattr(os, _name))
