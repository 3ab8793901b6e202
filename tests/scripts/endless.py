"""Task 1 of an array saves until it is stopped. Other tasks, and any that has been requeued, take five steps."""

import itertools
import os
import sys
import time

from slurmflash import Checkpointer

print(f"with site {os.environ.get('SITE')} and", *sys.argv[1:])
ckpt, state = Checkpointer(), {"task": os.environ["SLURM_ARRAY_TASK_ID"]}
done = ckpt.load(state) or 0
endless = state["task"] == "1" and not done
for step in itertools.count(done + 1) if endless else range(done + 1, done + 6):
    time.sleep(0.2)
    print(f"task {state['task']} saves {step}")
    ckpt.save(step, state, persist=step == 2)
ckpt.close()
