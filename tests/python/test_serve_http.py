"""writehead serve frames requests as RFC 9112 says."""

import json
import socket

import pytest
from http_cases import ILL_FRAMED, NEXT, WELL_FRAMED, request, split_replies
from serving import COMPLETIONS, Server, read_reply, read_to_end

LAST = request(b"GET /v1/models", b"Connection: close")


@pytest.fixture(scope="module")
def server(program, served_model):
    with Server(program.path, served_model) as running:
        yield running


def converse(server, data, piece=1 << 20):
    """The replies up to the close. A server that stays open times out."""
    with server.connect() as connection:
        connection.settimeout(5)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start in range(0, len(data), piece):
            connection.sendall(data[start : start + piece])
        return split_replies(read_to_end(connection), to_head=data.startswith(b"HEAD"))


@pytest.mark.parametrize("piece", [1 << 20, 1], ids=["whole", "bytewise"])
@pytest.mark.parametrize("name", WELL_FRAMED)
def test_a_valid_request_gets_one_reply_and_the_next_is_read(server, name, piece):
    data, status = WELL_FRAMED[name]
    first, last = converse(server, data + LAST, piece)
    assert first.status == status, first.body
    assert (last.status, json.loads(last.body)["object"]) == (200, "list")


@pytest.mark.parametrize("name", ILL_FRAMED)
def test_an_ill_framed_request_gets_a_400_and_a_close(server, name):
    [reply] = converse(server, ILL_FRAMED[name] + NEXT)
    assert (reply.status, reply.headers["Connection"]) == (400, "close")
    assert json.loads(reply.body)["error"]["code"] == "invalid_request"


@pytest.mark.parametrize(
    "headers",
    [
        [b"Connection: TE, close", b"TE: trailers"],
        [b"connection:CLOSE,TE"],
        [b"Connection: keep-alive", b"Connection: close"],
        [b"Connection: a,\tclose\t"],
        [b"Connection: close\t, TE"],
    ],
)
def test_close_counts_anywhere_in_a_connection_list(server, headers):
    [reply] = converse(server, request(b"GET /health", *headers) + NEXT)
    assert (reply.status, reply.headers["Connection"]) == (200, "close")


def test_http_1_0_needs_no_host_and_stays_open_only_if_asked(server):
    once = b"GET /health HTTP/1.0\r\n\r\n"
    again = b"GET /health HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n"
    replies = converse(server, again + once + NEXT)
    assert [reply.headers["Connection"] for reply in replies] == ["keep-alive", "close"]


def test_a_reply_to_head_has_the_length_but_not_the_body(server):
    for path, status in [(b"/health", 200), (b"/other", 404)]:
        head, get = converse(
            server, request(b"HEAD " + path) + request(b"GET " + path, b"Connection: close")
        )
        assert (head.status, int(head.headers["Content-Length"])) == (status, len(get.body))
    [refusal] = converse(server, request(b"HEAD /health", b"Content-Length: x"))
    assert refusal.status == 400


def test_the_host_of_an_absolute_target_counts(server):
    assert server.fetch("http://page.example/v1/models")[0] == 403
    assert server.fetch("http://localhost/v1/models", Host="page.example")[0] == 200


def test_a_body_that_will_be_refused_is_not_asked_for(server):
    for headers, status in [({"Content_Length": 1 << 30}, 413), ({"Origin": "null"}, 403)]:
        headers = {"Content_Length": 9, "Expect": "100-continue"} | headers
        with server.send(COMPLETIONS, b"", **headers) as connection:
            assert connection.recv(12) == b"HTTP/1.1 %d" % status


def test_chunks_count_towards_the_limit_before_they_come(server):
    start = request(b"POST /v1/completions", b"Transfer-Encoding: chunked") + b"1\r\n \r\n"
    for size in [b"400000", b"f" * 15]:
        [reply] = converse(server, start + size + b"\r\n")
        assert reply.status == 413


def test_a_client_that_stops_sending_gets_the_replies_that_need_no_wait(server):
    with server.connect() as connection:
        connection.sendall(NEXT * 50)
        connection.shutdown(socket.SHUT_WR)
        assert len(split_replies(read_to_end(connection))) == 50


def test_a_long_request_may_be_sent_ahead_of_its_turn(server):
    bodies = [json.dumps({"prompt": "x" * n}).encode().ljust(1 << 20) for n in (3, 5)]
    data = b"".join(server.format(COMPLETIONS, body) for body in bodies)
    *replies, _ = converse(server, data + LAST)
    assert [json.loads(reply.body)["usage"]["prompt_tokens"] for reply in replies] == [3, 5]


@pytest.mark.parametrize("stream", [False, True])
def test_closing_the_sending_half_ends_an_answer(server, stream):
    body = {"prompt": "x", "n": 128, "max_tokens": 9999, "ignore_eos": True, "stream": stream}
    with server.send(COMPLETIONS, body) as connection:
        server.wait_for(requests_held=1)
        connection.shutdown(socket.SHUT_WR)
        server.wait_idle()


def test_a_long_body_reaches_a_client_of_http_1_0_whole(server):
    body = {"prompt": "x" * 2000, "n": 2, "echo": True, "logprobs": 20, "seed": 1}
    with server.send(COMPLETIONS, body, version="1.0", Connection="keep-alive") as connection:
        old = read_reply(connection)[2]
    assert len(old) > 2 << 20
    assert json.loads(old)["choices"] == json.loads(server.fetch(COMPLETIONS, body)[2])["choices"]
