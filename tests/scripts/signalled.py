"""Says which of SIGUSR1 and SIGUSR2 it gets, until the file that its argument names exists."""

import os
import signal
import sys
import time

for number in (signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda number, _: os.write(1, f"got {signal.Signals(number).name}\n".encode()))
print("listening", flush=True)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
