"""An S3 server: MinIO, or moto where MinIO cannot be had."""

import importlib.util
import os
import secrets
import shutil
import socket
import subprocess
import sys

import s3fs

from harness import ROOT, unavailable, until

MINIO = shutil.which("minio") or shutil.which(ROOT / ".tools/minio/bin/minio")


def free_port(host="127.0.0.1"):
    with socket.create_server((host, 0)) as probe:
        return probe.getsockname()[1]


class S3Server:
    def __init__(self, folder, host="127.0.0.1"):
        self.address = (host, free_port(host))
        self.env = {
            "AWS_ENDPOINT_URL": f"http://{host}:{self.address[1]}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(12),
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        if MINIO:
            command = [MINIO, "server", folder / "data", "--address", f"{host}:{self.address[1]}", "--quiet"]
            command += ["--certs-dir", folder / "certs"]
        elif importlib.util.find_spec("moto"):
            command = [sys.executable, "-m", "moto.server", "-H", host, "-p", str(self.address[1])]
        else:
            unavailable("neither MinIO nor moto is installed; run tests/testbed/setup")
        options = {"MINIO_ROOT_USER": "tester", "MINIO_ROOT_PASSWORD": self.env["AWS_SECRET_ACCESS_KEY"]}
        options |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        with open(folder / "server.log", "wb") as log:
            self.process = subprocess.Popen(command, env=os.environ | options, stdout=log, stderr=log)
        self.fs = s3fs.S3FileSystem(
            key="tester",
            secret=self.env["AWS_SECRET_ACCESS_KEY"],
            endpoint_url=self.env["AWS_ENDPOINT_URL"],
            use_listings_cache=False,
        )
        try:
            until(self._answers, lambda: f"the S3 server: {(folder / 'server.log').read_text()}")
        except BaseException:
            self.stop()
            raise

    def _answers(self):
        try:
            socket.create_connection(self.address, 1).close()
            self.fs.ls("")
        except OSError:
            return False
        return True

    def bucket(self):
        self.fs.mkdir(name := f"test-{secrets.token_hex(4)}")
        return name

    def stop(self):
        self.process.kill()
        self.process.wait()
