"""Log files on a disk that lags, hangs or is full."""

import os
import re
import threading
from unittest import mock

from slurmflash.agent.worker_group import WorkerGroup
from slurmflash.proc.command import Command
from slurmflash.proc.output import Sink
from slurmflash.proc.spawner import Child


def test_a_burst_loses_its_middle_with_a_note_and_keeps_its_end(tmp_path):
    disk_is_back = threading.Event()
    sink = Sink(lambda: disk_is_back.wait() and os.open(tmp_path / "log", os.O_WRONLY | os.O_CREAT))
    for _ in range(30):
        sink.write(b"#" * (1 << 20))
    sink.write(b"the true cause\n")
    assert sink.close(0) > 30 << 20
    disk_is_back.set()
    assert sink.close(60) == 0
    log = (tmp_path / "log").read_bytes()
    dropped = sum(map(int, re.findall(rb"\n.slurmflash. (\d+) bytes of output were dropped here\n", log)))
    assert log.endswith(b"#the true cause\n") and dropped and log.count(b"#") + dropped == 30 << 20


def test_a_log_whose_end_cannot_be_written_is_warned_of():
    read, write = os.pipe()
    spawner, console = mock.Mock(**{"spawn.return_value": Child(0, read)}), mock.Mock()
    logs = mock.Mock(**{"path.return_value": "rank-0.log", "url.return_value": "rank-0.log"})
    logs.sink.return_value = Sink(lambda: os.open("/dev/full", os.O_WRONLY))
    group = WorkerGroup(
        spawner, mock.Mock(), "node", Command(kind="script", target="x"), [{"RANK": "0"}], None, logs, console
    )
    os.write(write, b"last words")
    os.close(write)
    group.drain(60)
    console.emit.assert_called_once_with("warning", "rank-0.log lacks its last 10 bytes: its disk is slow or full")
