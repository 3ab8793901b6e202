"""Stands between a job and the tests' S3 server, to count what is read and to make requests fail."""

import http.client
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_ERRORS = {500: "InternalError", 503: "SlowDown", 403: "AccessDenied"}


class S3Proxy:
    """`fault(method, path)` gives None, a status, "reset", or what befalls the reply: "lost" or "halved"."""

    def __init__(self, server):
        self.fault = lambda method, path: None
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
                    upstream = http.client.HTTPConnection(*server.address, timeout=60)
                    upstream.request(
                        self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"}
                    )
                    answer = upstream.getresponse()
                    data = answer.read()
                    upstream.close()
                    proxy.served.append((self.command, self.path, len(data)))
                if fault == "halved":
                    self.close_connection = True
                    return self.reply(answer.status, [("Content-Length", len(data))], data[: len(data) // 2])
                if fault:
                    self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    self.close_connection = True
                    return self.connection.close()
                headers = {k: v for k, v in answer.getheaders() if k not in ("Transfer-Encoding", "Connection")}
                return self.reply(answer.status, ({"Content-Length": len(data)} | headers).items(), data)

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
