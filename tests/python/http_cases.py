"""Requests at the edges of RFC 9112. An ill-framed one's body is itself a request, NEXT, which a
server that is wrong about the framing would answer."""

import http.client
import io
from types import SimpleNamespace


def request(line, *headers, host=b"localhost", version=b"HTTP/1.1"):
    hosts = [b"Host: " + host] if host else []
    return b"\r\n".join([line + b" " + version, *hosts, *headers, b"", b""])


def split_replies(data, to_head=False):
    """All of the bytes must be replies with a Content-Length. The first may be to a HEAD."""
    stream, replies = io.BytesIO(data), []
    while line := stream.readline():
        assert line.startswith(b"HTTP/1."), data
        headers = http.client.parse_headers(stream)
        body = stream.read(0 if to_head and not replies else int(headers["Content-Length"]))
        replies.append(SimpleNamespace(status=int(line.split()[1]), headers=headers, body=body))
    return replies


POST, CHUNKED = b"POST /v1/completions", b"Transfer-Encoding: chunked"
NEXT = request(b"GET /health")
BODY = b'{"prompt": "x", "max_tokens": 1}'
N = len(NEXT)
LENGTH, BODY_LENGTH = b"Content-Length: %d" % N, b"Content-Length: %d" % len(BODY)
H2C = [b"Connection: Upgrade, HTTP2-Settings", b"Upgrade: h2c", b"HTTP2-Settings: AAMAAABk"]


def chunks(data=BODY, extension=b"", trailers=b""):
    return b"%x%s\r\n%s\r\n0%s\r\n%s\r\n" % (len(data), extension, data, extension, trailers)


def chunked(body, *headers):
    return request(POST, CHUNKED, *headers) + body


def post(*headers, **parts):
    return request(POST, *headers, **parts) + NEXT


EXTENSIONS = [b";a", b";a=b", b";a=b;c=d", b';a="b; \\" c";d', b" ; a = b", b"\t;a"]

# Each with the status of its one reply.
WELL_FRAMED = {
    **{
        f"{method.decode()} with {name}": (request(method + b" /health", header) + body, status)
        for method, status in [(b"HEAD", 200), (b"GET", 200), (b"OPTIONS", 405), (b"TRACE", 405)]
        for name, header, body in [("a body", LENGTH, NEXT), ("chunks", CHUNKED, chunks(NEXT))]
    },
    **{f"extension {e.decode()}": (chunked(chunks(extension=e)), 200) for e in EXTENSIONS},
    "trailers": (chunked(chunks(trailers=b"A: b\r\nOrigin: null\r\nHost: c\r\n")), 200),
    "a chunk for each byte": (
        chunked(b"".join(b"001\r\n%c\r\n" % byte for byte in BODY) + b"00\r\n\r\n"),
        200,
    ),
    "any case": (request(POST, b"transfer-encoding:CHUNKED") + chunks(), 200),
    "blanks around a length": (request(POST, b"Content-Length:\t0%d \t" % len(BODY)) + BODY, 200),
    "CRLF before it": (b"\r\n" + NEXT, 200),
    "CRLF after its body": (request(POST, BODY_LENGTH) + BODY + b"\r\n\r\n", 200),
    "no length and no body": (request(POST), 400),
    "empty and Latin-1 values": (request(b"GET /health", b"A:", b"B: \xe9", b"C: "), 200),
    "a query": (request(b"GET /health?a=/b"), 200),
    "an absolute target": (request(b"GET http://localhost:1/health?a"), 200),
    "an asterisk": (request(b"OPTIONS *"), 404),
    "an offer to upgrade": (request(b"GET /health", *H2C), 200),
    "an offer with a body": (request(POST, *H2C, BODY_LENGTH) + BODY, 200),
    "an offer with chunks": (chunked(chunks(), *H2C), 200),
}

LENGTHS = [b"+%d" % N, b"-%d" % N, b"0x%x" % N, b"0, %d" % N, b"0 %d" % N, b"%d.0" % N, b""]
LENGTHS += [b"%d" % 2**64, b"%d" % (2**64 + N)]
CODINGS = [b"gzip", b"identity", b"gzip, chunked", b"chunked, gzip", b"chunked, chunked", b""]
CODINGS += [b"xchunked", b'"chunked"', b"chunked;a=b", b"\x0bchunked"]
SIZES = [
    b"",
    b"0x2",
    b"+2",
    b"-2",
    b" 2",
    b"2 2",
    b"2_",
    b";a",
    b"1" + b"0" * 16,
    b"2;a\rb",
    b"2;\0",
]

ILL_FRAMED = {
    **{f"length {n.decode()}": post(b"Content-Length: " + n) for n in LENGTHS},
    **{
        f"coding {coding}": request(POST, b"Transfer-Encoding: " + coding) + chunks()
        for coding in CODINGS
    },
    **{f"chunk size {size}": chunked(size + b"\r\n{}\r\n0\r\n\r\n") for size in SIZES},
    **{f"host {h.decode()}": post(LENGTH, host=h) for h in [b"a b", b"a/b", b"a@b", b"a:b", b"[a"]},
    "a space before the colon": post(b"Content-Length : %d" % N),
    "a tab before the colon": post(b"Content-Length\t: %d" % N),
    "a space before a coding's colon": post(b"Transfer-Encoding : chunked"),
    "two lengths": post(b"Content-Length: 0", LENGTH),
    "two lengths, the long one first": post(LENGTH, b"content-length: 0"),
    "chunks and a length": chunked(chunks(), b"Content-Length: 4"),
    "a length and chunks": request(POST, b"Content-Length: 0", CHUNKED) + chunks(),
    "chunked twice": chunked(chunks(), CHUNKED),
    "chunks in HTTP/1.0": request(POST, CHUNKED, b"Connection: keep-alive", version=b"HTTP/1.0")
    + chunks(),
    "a folded line": post(b"A: b", b" " + LENGTH),
    "a folded length": post(b"Content-Length:", b"\t%d" % N),
    "a blank before the first header": post(b" " + LENGTH, b"Host: localhost", host=None),
    "a line of blanks": post(b" ", LENGTH),
    "a bare CR": post(b"A: b\r" + LENGTH),
    "a bare CR in an empty value": post(b"A:\rx" + LENGTH),
    "a bare CR before CRLF": post(b"A: b\r", LENGTH),
    "a bare LF": post(b"A: b\n" + LENGTH),
    "NUL in a value": post(LENGTH, b"A: \0"),
    "NUL in a name": post(b"Content-Length\0: %d" % N),
    "NUL in the target": request(b"GET /health\0a"),
    "no name": post(b": a"),
    "no colon": post(b"Content-Length"),
    "no Host": request(b"GET /health", host=None),
    "two Hosts": request(b"GET /health", b"host: localhost"),
    "data past its chunk": chunked(b"2\r\n{}ab0\r\n\r\n"),
    "a blank past its chunk": chunked(b"2\r\n{} \r\n0\r\n\r\n"),
    "LF after a chunk": chunked(b"2\r\n{}\n0\r\n\r\n"),
    "LF in an extension": chunked(b"2;a\nb\r\n{}\r\n0\r\n\r\n"),
    "an endless extension": chunked(chunks(extension=b";" + b"a" * 40_000)),
    "endless trailers": chunked(chunks(trailers=b"A: b\r\n" * 6000)),
    "a request as a trailer": chunked(b"2\r\n{}\r\n0\r\n"),
    "no version": b"GET /health\r\n\r\n",
    "another protocol": request(b"GET /health", version=b"RTSP/1.0"),
    "HTTP/2": b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
    "a tunnel": request(b"CONNECT localhost:1"),
    "a tunnel to a path, with a body": request(b"CONNECT /health", LENGTH) + NEXT,
    "a tunnel to a URL, with chunks": request(b"CONNECT http://localhost/", CHUNKED) + chunks(NEXT),
}
