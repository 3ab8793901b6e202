"""A node's probe processes, one for each device. One that crashes or hangs is a reading like any other."""

import json
import os
import select
import signal
import time
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from slurmflash.check.records import Fault, Measurement
from slurmflash.proc.output import Pump
from slurmflash.proc.spawner import PARENT, Spawner
from slurmflash.store.records import printable

_LOOK_S = 0.05
_EXIT_S = 10


class Probe:
    def __init__(self, spawner: Spawner, environment: Mapping[str, str]) -> None:
        self._spawner = spawner
        # The parent passes no descriptors on, so the child opens our pipes by their names in /proc.
        self._pipes = (*os.pipe(), *os.pipe())
        theirs_in, self._requests, self.answers, theirs_out = self._pipes
        names = [f"/proc/{os.readlink('/proc/self')}/fd/{end}" for end in (theirs_in, theirs_out)]
        job = {"kind": "module", "target": "slurmflash.check.probe", "args": names, "title": "slurmflash: probe"}
        self.child = spawner.spawn(job | {"env": dict(environment)})
        self._output = Pump(self.child.output, None, None)
        self._received = b""
        self._killed = False

    def send(self, request: Mapping[str, Any]) -> None:
        os.write(self._requests, json.dumps(request).encode() + b"\n")

    def answer(self) -> Measurement | None:
        """Never blocks."""
        dead = self.child.status is not None
        while _readable([self.answers], 0):
            self._received += os.read(self.answers, 1 << 16)
        if self._received.endswith(b"\n"):
            line, self._received = self._received, b""
            return msgspec.json.decode(line, type=Measurement)
        if not dead:
            return None
        if self.child.orphaned:
            return Measurement(fault=Fault("died", f"{PARENT} failed: {self.child.summary}"))
        last = "" if self.child.details else self._output.tail(0.2).strip().rpartition("\n")[2][-200:]
        text = f"the probe crashed: {self.child.summary or 'exit status 0'}" + (f", after: {last}" if last else "")
        if not self._killed:  # a second try may pass, and then the verdict would not mention it
            self._spawner.warn(printable(f"during the node check, {text}"))
        return Measurement(fault=Fault("died", printable(text)))

    def kill(self) -> None:
        self._killed = True
        self._spawner.signal([self.child], signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        for end in self._pipes:
            os.close(end)


class Probes:
    def __init__(self, spawner: Spawner, environment: Mapping[str, str], pause: Callable[[float], None]) -> None:
        self._spawner = spawner
        self._environment = environment
        self._pause = pause
        self._running: dict[int, Probe] = {}
        self._all: list[Probe] = []

    def __contains__(self, device: int) -> bool:
        return device in self._running

    def ask(self, requests: Mapping[int, Mapping[str, Any]], timeout: float, setting: str) -> dict[int, Measurement]:
        """Asks the probes of some devices at once. Those that fail are ended, as their state is unknown."""
        self._pause(0)
        for device, request in requests.items():
            if device not in self._running:
                self._running[device] = Probe(self._spawner, self._environment)
                self._all.append(self._running[device])
            self._running[device].send(request)
        readings: dict[int, Measurement] = {}
        left = timeout
        while waiting := {device: self._running[device] for device in requests if device not in readings}:
            began = time.monotonic()
            _readable([probe.answers for probe in waiting.values()], _LOOK_S)
            self._pause(0)
            left -= min(time.monotonic() - began, 1)  # a job that was suspended has not hung
            for device, probe in waiting.items():
                if reading := probe.answer():
                    readings[device] = reading
                elif left < 0:
                    readings[device] = Measurement(fault=Fault("died", f"the probe hung for {timeout:g} s ({setting})"))
        for device, reading in readings.items():
            if reading.fault:
                self._running.pop(device).close()
        return dict(sorted(readings.items()))

    def kill(self) -> None:
        """Safe on any thread, and never blocks."""
        for probe in self._all.copy():
            probe.kill()

    def close(self) -> None:
        """Returns once the devices are free for the workers."""
        while self._running:
            self._running.popitem()[1].close()
        deadline = time.monotonic() + _EXIT_S
        while not self._spawner.closed and any(probe.child.pid and probe.child.status is None for probe in self._all):
            if time.monotonic() > deadline:
                return
            time.sleep(0.005)


def _readable(descriptors: list[int], timeout: float) -> bool:
    poll = select.poll()  # `select.select` refuses numbers above 1,023, which a large job's agent reaches
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(timeout * 1000))
