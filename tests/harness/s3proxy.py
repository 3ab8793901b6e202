"""Stands between a job and the tests' S3 server, to count reads, make requests fail, and act as other servers do."""

import dataclasses
import hashlib
import http.client
import re
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, urlencode

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

_ERRORS = {500: "InternalError", 503: "SlowDown", 403: "AccessDenied"}


@dataclasses.dataclass
class Request:
    server: object
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def query(self):
        return dict(parse_qsl(self.path.partition("?")[2], keep_blank_values=True))

    def send(self):
        """The server's status, headers and body."""
        upstream = http.client.HTTPConnection(*self.server.address, timeout=60)
        upstream.request(self.method, self.path, self.body, self.headers)
        answer = upstream.getresponse()
        data = answer.read()
        upstream.close()
        headers = {k: v for k, v in answer.getheaders() if k not in ("Transfer-Encoding", "Connection")}
        return answer.status, headers, data

    def plain(self, **query):
        """Sends it with that query and none of its headers, signed anew."""
        env, path = self.server.env, f"{self.path.partition('?')[0]}?{urlencode(query, quote_via=quote)}"
        signed = AWSRequest(self.method, env["AWS_ENDPOINT_URL"] + path, data=self.body)
        keys = Credentials(env["AWS_ACCESS_KEY_ID"], env["AWS_SECRET_ACCESS_KEY"])
        S3SigV4Auth(keys, "s3", env["AWS_DEFAULT_REGION"]).add_auth(signed)
        return dataclasses.replace(self, path=path, headers=dict(signed.headers)).send()

    def refuse(self, status, code):
        text = f"<Error><Code>{code}</Code><Message>injected {code}</Message></Error>"
        return status, {}, b"" if self.method == "HEAD" else text.encode()


class S3Proxy:
    """`fault(method, path)` gives None, a status, "reset", or what befalls the reply: "lost" or "halved".

    `quirk(request)` may change a request, or give the reply to it. The quirks are at the end of this file.
    """

    def __init__(self, server):
        self.fault = lambda method, path: None
        self.quirk = lambda request: None
        self.fired = []
        self.connections = 0
        self.served = []  # method, path and the length of the reply
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def setup(self):
                proxy.connections += 1
                super().setup()

            def relay(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if fault := proxy.fault(self.command, self.path):
                    proxy.fired.append(fault)
                if fault in _ERRORS:
                    text = f"<Error><Code>{_ERRORS[fault]}</Code><Message>injected</Message></Error>".encode()
                    return self.reply(fault, [("Content-Length", len(text))], b"" if self.command == "HEAD" else text)
                if fault != "reset":
                    headers = {k: v for k, v in self.headers.items() if k != "Expect"}
                    request = Request(server, self.command, self.path, headers, body)
                    if answer := proxy.quirk(request):
                        proxy.fired.append(answer[0])
                    status, headers, data = answer or request.send()
                    proxy.served.append((self.command, self.path, len(data)))
                if fault == "halved":
                    self.close_connection = True
                    return self.reply(status, [("Content-Length", len(data))], data[: len(data) // 2])
                if fault:
                    self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    self.close_connection = True
                    return self.connection.close()
                return self.reply(status, ({"Content-Length": len(data)} | headers).items(), data)

            def reply(self, status, headers, data):
                self.send_response_only(status)
                for name, value in headers:
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(data)

            do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

            def handle_error(self, *_):
                """Clients that are killed hang up."""

        self._server = Server(("127.0.0.1", 0), Handler)
        self.env = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._server.server_port}"}
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


@pytest.fixture
def proxy(s3_server, bucket, monkeypatch):
    with S3Proxy(s3_server) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.env["AWS_ENDPOINT_URL"])
        yield proxy


def refuses_conditions(request):
    return request.refuse(501, "NotImplemented") if "If-None-Match" in request.headers else None


def ignores_conditions(request):
    return request.plain() if "If-None-Match" in request.headers else None


class DirectoryBucket:
    """Lists in no order, two names a page, and takes only prefixes that end in a slash."""

    def __init__(self):
        self._uploaded = set()

    def __call__(self, request):
        query = request.query
        if request.method == "POST" and "uploads" in query:
            self._uploaded.add(request.path.partition("?")[0].split("/", 2)[2])
        if request.method != "GET" or "prefix" not in query:
            return None
        if query["prefix"] and not query["prefix"].endswith("/"):
            return request.refuse(400, "InvalidRequest")
        if "uploads" in query:  # MinIO finds them only by their whole key
            pages = [request.plain(uploads="", prefix=key) for key in self._uploaded if key.startswith(query["prefix"])]
            found = re.findall(rb"<Upload>.*?</Upload>", b"".join(page[2] for page in pages))
            return 200, {}, b"<ListMultipartUploadsResult>%b</ListMultipartUploadsResult>" % b"".join(found)
        after = query.pop("continuation-token", "")
        entries = re.findall(
            rb"<Contents>.*?</Contents>|<CommonPrefixes>.*?</CommonPrefixes>", request.plain(**query)[2]
        )
        by_hash = {hashlib.sha256(entry.partition(b"</")[0]).hexdigest(): entry for entry in entries}
        left = sorted(digest for digest in by_hash if digest > after)
        page = b"<EncodingType>url</EncodingType>" + b"".join(by_hash[digest] for digest in left[:2])
        if left[2:]:
            page += f"<IsTruncated>true</IsTruncated><NextContinuationToken>{left[1]}</NextContinuationToken>".encode()
        return 200, {}, b"<ListBucketResult>%b</ListBucketResult>" % page
