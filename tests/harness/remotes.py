"""Storage other than folders and s3://, all on loopback: SFTP, FTP, and mounts without hard links."""

import contextlib
import json
import os
import resource
import shutil
import socket
import subprocess
import threading

import fsspec.config
import paramiko
import pytest

from harness import ROOT, unavailable, until
from harness.s3 import free_port

RCLONE = shutil.which("rclone") or shutil.which(ROOT / ".tools/rclone/bin/rclone")
SFTP_SERVER = shutil.which("sftp-server", path="/usr/lib/openssh:/usr/libexec/openssh:/usr/lib/ssh")
PASSWORD = "s3cret-pw"


def configure(monkeypatch, scheme, **options):
    """fsspec's settings, for this process and for those that it starts."""
    monkeypatch.setitem(fsspec.config.conf, scheme, options)
    monkeypatch.setenv(f"FSSPEC_{scheme.upper()}", json.dumps(options))


def log_in(monkeypatch, password=PASSWORD):
    configure(monkeypatch, "sftp", password=password, allow_agent=False, look_for_keys=False)


class SftpServer(paramiko.ServerInterface):
    """OpenSSH's sftp-server, behind paramiko's SSH so that no sshd is needed."""

    def __init__(self, folder):
        if not SFTP_SERVER:
            unavailable("OpenSSH's sftp-server is not installed; run tests/testbed/setup")
        self._key = paramiko.ECDSAKey.generate()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"sftp://tester@127.0.0.1:{self._listener.getsockname()[1]}{folder}"
        self.transports, self.processes, self.logins = [], [], 0
        self.largest_file = resource.RLIM_INFINITY
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                connection = self._listener.accept()[0]
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.transports.append(transport := paramiko.Transport(connection))
                transport.add_server_key(self._key)
                transport.start_server(threading.Event(), self)

    def check_auth_password(self, username, password):
        self.logins += 1
        return paramiko.AUTH_SUCCESSFUL if (username, password) == ("tester", PASSWORD) else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, chanid):
        return paramiko.OPEN_SUCCEEDED

    def check_channel_subsystem_request(self, channel, name):
        ours, theirs = socket.socketpair()
        with theirs:  # it goes on ignoring SIGXFSZ, as we do, so that a write past the limit just fails
            process = subprocess.Popen([SFTP_SERVER], stdin=theirs, stdout=theirs, restore_signals=False)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (self.largest_file, self.largest_file))
        self.processes.append(process)

        def relay(source, target):
            with contextlib.suppress(OSError, EOFError):
                while data := source.recv(1 << 16):
                    target.sendall(data)
            process.kill()

        for ends in ((channel, ours), (ours, channel)):
            threading.Thread(target=relay, args=ends, daemon=True).start()
        return True

    def hang_up(self):
        for transport in list(self.transports):
            transport.close()

    def stop(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.hang_up()
        for process in self.processes:
            process.kill()
            process.wait()


@pytest.fixture
def sftp(tmp_path, monkeypatch):
    (folder := tmp_path / "served").mkdir()
    log_in(monkeypatch)
    server = SftpServer(folder)
    server.folder = folder
    yield server
    server.stop()


@contextlib.contextmanager
def _running(command, log, ready, env=None):
    with open(log, "wb") as file:
        process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    try:
        until(lambda: ready() or process.poll() is not None, lambda: f"{command[0]}: {log.read_text()}")
        if process.poll() is not None:
            unavailable(f"{command[0]} does not run here: {log.read_text()}")
        yield
    finally:
        process.kill()
        process.wait()


def _rclone(*words):
    if not RCLONE:
        unavailable("rclone is not installed; run tests/testbed/setup")
    return [RCLONE, "--config", os.devnull, *words]


@contextlib.contextmanager
def served_by_rclone(protocol, folder):
    """Gives the URL of the folder, without the password."""

    def listens():
        with socket.socket() as client:
            return not client.connect_ex(("127.0.0.1", port))

    folder.mkdir(exist_ok=True)
    port = free_port()
    login = [] if protocol == "http" else ["--user", "tester", "--pass", PASSWORD]
    command = _rclone("serve", protocol, folder, "--addr", f"127.0.0.1:{port}", "--cache-dir", f"{folder}.cache")
    with _running([*command, *login], folder.with_suffix(".log"), listens):
        yield f"{protocol}://{'tester@' if login else ''}127.0.0.1:{port}"


@contextlib.contextmanager
def _mounted(command, folder, env=None):
    folder.mkdir()
    with _running(command, folder.with_suffix(".log"), folder.is_mount, env):
        try:
            yield folder
        finally:
            subprocess.run(["fusermount3", "-uz", folder], check=True)


def bucket_mount(server, bucket, folder, *options):
    """rclone's mount of a bucket: no links, no empty folders in the bucket, and files written only front to back."""
    settings = {"PROVIDER": "Minio", "ENDPOINT": server.env["AWS_ENDPOINT_URL"], "ACCESS_KEY_ID": "tester"}
    settings["SECRET_ACCESS_KEY"] = server.env["AWS_SECRET_ACCESS_KEY"]
    env = os.environ | {f"RCLONE_S3_{name}": value for name, value in settings.items()}
    return _mounted(_rclone("mount", f":s3:{bucket}", folder, *options), folder, env)


def share_mount(source, folder):
    """A file server's mount without hard links, as many SMB shares are."""
    if not (SFTP_SERVER and shutil.which("sshfs")):
        unavailable("sshfs is not installed; run tests/testbed/setup")
    source.mkdir()
    (ssh := folder.with_suffix(".sh")).write_text(f"#!/bin/sh\nexec {SFTP_SERVER}\n")
    ssh.chmod(0o755)
    return _mounted(["sshfs", "-f", "-o", f"ssh_command={ssh},disable_hardlink", f"localhost:{source}", folder], folder)


@pytest.fixture
def place(request, tmp_path, monkeypatch):
    """An empty place for checkpoints, of the kind that the test's parameter names."""
    fixture = request.getfixturevalue
    with contextlib.ExitStack() as stack:
        match request.param:
            case "folder":
                yield str(tmp_path / "folder")
            case "s3" | "s3a":  # s3a:// takes the general path for object stores, as gs:// and abfs:// do
                yield f"{request.param}://{fixture('bucket')}/place"
            case "sftp":
                yield f"{fixture('sftp').url}/place"
            case "ftp":
                configure(monkeypatch, "ftp", password=PASSWORD)
                yield stack.enter_context(served_by_rclone("ftp", tmp_path / "served")) + "/place"
            case "bucket-mount":
                mount = bucket_mount(fixture("s3_server"), fixture("bucket"), tmp_path / "mount")
                yield f"{stack.enter_context(mount)}/place"
            case "share-mount":
                yield f"{stack.enter_context(share_mount(tmp_path / 'served', tmp_path / 'mount'))}/place"


def places(*kinds, further=()):
    """Runs a test on each kind of `place`."""
    marks = {kind: [] if kind == "folder" else [pytest.mark.slow] for kind in kinds}
    marks |= {kind: [pytest.mark.slow, pytest.mark.further] for kind in further}
    return pytest.mark.parametrize("place", [pytest.param(kind, marks=marks[kind]) for kind in marks], indirect=True)
