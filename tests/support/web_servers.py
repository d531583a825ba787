"""Servers on loopback that misbehave as told, for what a real one cannot be made to do."""

import http.client
import http.server
import re
import ssl
import threading
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote, urlsplit


def error(status, code, fields="", **headers):
    return status, f"<Error><Code>{code}</Code>{fields}</Error>", headers


def forward(request, port):
    """What the real server on that port answers."""
    upstream = http.client.HTTPConnection("127.0.0.1", port)
    upstream.request(request.method, request.target, request.body, dict(request.headers))
    answer = upstream.getresponse()
    return answer.status, answer.read(), {}


class WebServer(http.server.ThreadingHTTPServer):
    """`answer` takes a request, and returns (status, body, headers), or False to hang up."""

    request_queue_size = 64

    def __init__(self, answer, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer, self.requests = answer, []
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tls / "cert.pem", tls / "key.pem")
            self.socket = context.wrap_socket(self.socket, server_side=True)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,)).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(http.server.BaseHTTPRequestHandler):
    def serve(self):
        url = urlsplit(self.path)
        signed = re.search(r"Credential=([^/]*)/\d+/([^/]*)", self.headers.get("Authorization", ""))
        request = SimpleNamespace(
            method=self.command,
            target=self.path,
            path=unquote(url.path),
            query=dict(parse_qsl(url.query)),
            headers=self.headers,
            body=self.rfile.read(int(self.headers.get("Content-Length", 0))),
            key_id=signed and signed[1],
            region=signed and signed[2],
        )
        self.server.requests.append(request)
        if reply := self.server.answer(request):
            status, body, headers = reply
            body = body.encode() if isinstance(body, str) else body
            self.send_response_only(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_PUT = do_POST = do_DELETE = serve


class FaultyS3(WebServer):
    """The bucket "cache". `fault` sees each request first, and returns None to let it pass.

    It lists five objects a page, and knows only the first version of that call.
    """

    def __init__(self, tls=None):
        super().__init__(self._answer, tls)
        self.objects, self.fault = {}, lambda request: None

    def _answer(self, request):
        if (reply := self.fault(request)) is not None:
            return reply
        by_name = request.headers["Host"].startswith("cache.")
        key = request.path.removeprefix("/" if by_name else "/cache/")
        if request.method == "PUT":
            self.objects[key] = request.body
        elif request.method == "DELETE":
            self.objects.pop(key, None)
        elif key:
            return (200, self.objects[key], {}) if key in self.objects else error(404, "NoSuchKey")
        else:
            return 200, self._listing(request.query), {}
        return 200, "", {}

    def _listing(self, query):
        keys = [each for each in sorted(self.objects) if each.startswith(query.get("prefix", ""))]
        keys = [each for each in keys if each > query.get("marker", "")]
        page = "".join(f"<Contents><Key>{each}</Key></Contents>" for each in keys[:5])
        more = f"<IsTruncated>{str(len(keys) > 5).lower()}</IsTruncated>"
        return f"<ListBucketResult>{more}{page}</ListBucketResult>"
