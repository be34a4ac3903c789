"""What may stand between a client and a server on loopback."""

import selectors
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler


@contextmanager
def _serving(handler):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=[0.05]).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_address[1]}"
        finally:
            proxy.shutdown()


@contextmanager
def breaking_proxy(port, every, silently=False):
    """Yields a URL whose connections break after `every` bytes, and each one's byte count."""
    carried = []

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            upstream, total = socket.create_connection(("127.0.0.1", port)), 0
            with upstream, selectors.DefaultSelector() as ends, suppress(OSError):
                ends.register(self.request, selectors.EVENT_READ, upstream)
                ends.register(upstream, selectors.EVENT_READ, self.request)
                while total < every:
                    end = ends.select()[0][0]
                    if not (data := end.fileobj.recv(2**16)):
                        break
                    end.data.sendall(data)
                    total += len(data)
            carried.append(total)
            if silently:
                self.request.recv(1)  # Until the client gives up.

    with _serving(Relay) as url:
        yield url, carried


@contextmanager
def mounting_proxy(port, prefix):
    """Yields the URL of a server under a sub-path, which is stripped. It serves nothing else."""

    class Forward(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith(f"{prefix}/"):
                return self.send_error(404)
            upstream = HTTPConnection("127.0.0.1", port)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            upstream.request(self.command, self.path.removeprefix(prefix), body, dict(self.headers))
            answer = upstream.getresponse()
            self.send_response_only(answer.status)
            for header in answer.getheaders():
                self.send_header(*header)
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(answer.read())
            return upstream.close()

        do_GET = do_POST = forward

    with _serving(Forward) as url:
        yield url + prefix
