"""The HTTP client against a server that writes bytes by hand, under both ways of driving libcurl."""

import asyncio
import gzip
import re

import pytest

from foldrun.providers import curl
from foldrun.providers.errors import Fault
from foldrun.providers.transport import Transport

OPEN = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n5\r\nfirst\r\n"
HANG_UP = None


def whole(body, headers=b""):
    return b"HTTP/1.1 200 OK\r\n%bcontent-length: %d\r\n\r\n%b" % (headers, len(body), body)


@pytest.fixture(autouse=True, params=["watched", "polled"])
def driver(request, monkeypatch):
    monkeypatch.setattr(curl, "_can_watch_sockets", lambda: request.param == "watched")


def exchange(work, *answers, patience=None):
    """Runs `work(transport, url)`. Gives its result, and the connection, head and body of each request."""
    seen, left, writers = [], list(answers), []

    async def serve(reader, writer):
        writers.append(writer)
        try:
            while head := await reader.readuntil(b"\r\n\r\n"):
                length = re.search(rb"(?i)content-length: (\d+)", head)
                body = await reader.readexactly(int(length[1]) if length else 0)
                seen.append((writers.index(writer), head, body))
                if (answer := left.pop(0)) is HANG_UP:
                    break
                writer.write(answer)
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            writer.close()

    async def main():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            transport = Transport(url, patience, use_proxy=False)
            try:
                return await work(transport, url)
            finally:
                await transport.aclose()

    return asyncio.run(main()), seen


async def fetch(transport, url, method="POST", headers=None, body=b"{}"):
    try:
        async with transport.request(method, url, headers or {}, body) as response:
            return await response.read_all()
    except Fault as fault:
        return fault


def test_a_request_is_not_sent_again_when_a_reused_connection_closes():
    async def work(transport, url):
        return await fetch(transport, url), await fetch(transport, url)

    (first, second), seen = exchange(work, whole(b"one"), HANG_UP, whole(b"again"))
    assert first == b"one"
    assert (second.kind, second.reached) == ("down", True)
    assert [connection for connection, _, _ in seen] == [0, 0]


def test_a_part_is_read_while_the_body_stays_open_and_silence_is_a_fault():
    async def work(transport, url):
        async with transport.post(url, {}, b"") as response:
            part = await response.read()
            with pytest.raises(Fault, match=r"sent nothing for 0\.3 s"):
                await response.read()
        return part, await fetch(transport, url)

    parts, seen = exchange(work, OPEN, whole(b"next"), patience=0.3)
    assert parts == (b"first", b"next")
    assert [connection for connection, _, _ in seen] == [0, 1]


@pytest.mark.parametrize("is_zipped", [False, True])
def test_a_slow_reader_gets_a_long_body_whole_in_bounded_parts(monkeypatch, is_zipped):
    monkeypatch.setattr(curl, "MOST_UNREAD_BYTES", 20_000)
    body = b"".join(b"%d," % number for number in range(50_000))

    async def work(transport, url):
        parts = []
        async with transport.get(url, {}) as response:
            while part := await response.read():
                parts.append(part)
                await asyncio.sleep(0.001)
        return parts

    answer = whole(gzip.compress(body), b"content-encoding: gzip\r\n") if is_zipped else whole(body)
    parts, _ = exchange(work, answer)
    assert b"".join(parts) == body
    assert max(map(len, parts)) < 40_000


@pytest.mark.parametrize(
    ("method", "body"),
    [("GET", b""), ("DELETE", b""), ("POST", b""), ("POST", b"\0\xff" * 2**20)],
    ids=["get", "delete", "empty", "long"],
)
def test_a_request_arrives_as_it_was_given(method, body):
    _, [(_, head, received)] = exchange(
        lambda transport, url: fetch(transport, f"{url}/a b/é%2F?x=1", method, {"a": "b", "c": ""}, body),
        whole(b""),
    )
    assert head.startswith(f"{method} /a%20b/%C3%A9%2F?x=1 HTTP/1.1\r\n".encode())
    assert b"\r\na: b\r\nc:\r\n" in head and b"Expect" not in head
    assert received == body


def test_a_body_is_sent_from_its_parts():
    parts = [b"head", b"", b"x" * 300_000, b"tail"]
    headers = {"content-length": "300008"}
    _, [(_, head, received)] = exchange(
        lambda transport, url: fetch(transport, url, headers=headers, body=lambda: iter(parts)), whole(b"")
    )
    assert received == b"".join(parts)
    assert head.lower().count(b"content-length") == 1 and b"chunked" not in head


def test_an_error_in_making_a_body_is_raised_as_it_is():
    def parts():
        yield b"head"
        raise OSError("the disk failed")

    with pytest.raises(OSError, match="the disk failed"):
        exchange(lambda transport, url: fetch(transport, url, headers={"content-length": "9"}, body=parts))


def test_a_header_cannot_hold_another():
    fault, seen = exchange(lambda transport, url: fetch(transport, url, headers={"a": "b\r\nc: d"}))
    assert (fault.kind, fault.reached, seen) == ("rejected", False, [])


def test_only_the_final_responses_headers_count():
    async def work(transport, url):
        async with transport.get(url, {}) as response:
            return response.status, response.header("Retry-After"), response.header("link")

    found, _ = exchange(
        work, b"HTTP/1.1 103 Early Hints\r\nlink: x\r\n\r\n" + whole(b"", b"RETRY-after: 3\r\n")
    )
    assert found == (200, "3", None)
