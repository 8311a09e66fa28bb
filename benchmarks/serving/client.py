"""The least of HTTP that will do, since the load generator shares the server's cores."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

Json = dict[str, Any]


@dataclass
class Reply:
    status: int = 0
    first_seconds: float = 0.0  # until the first part of the body
    body: bytearray = field(default_factory=bytearray)

    def events(self) -> list[Json]:
        """The whole ones, so far."""
        events = self.body.split(b"\n\n")[:-1]
        return [json.loads(each[6:]) for each in events if each.startswith(b"data: {")]


class Connection:
    def __init__(self, port: int) -> None:
        self._port = port
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def post(self, path: str, body: Json, reply: Reply | None = None) -> Reply:
        """A caller who may cancel this passes a `reply`, and keeps what has come."""
        reply, started, data = reply or Reply(), perf_counter(), json.dumps(body).encode()
        self._streams = self._streams or await asyncio.open_connection("127.0.0.1", self._port)
        reader, writer = self._streams
        request = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(data)}\r\n\r\n"
        writer.write(request.encode() + data)
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        reply.status = int(head.split()[1])
        if length := head.partition(b"content-length:")[2]:
            reply.body += await reader.readexactly(int(length.split()[0]))
        else:
            while size := int(await reader.readline(), 16):
                reply.body += (await reader.readexactly(size + 2))[:-2]
                reply.first_seconds = reply.first_seconds or perf_counter() - started
            await reader.readline()
        if b"connection: close" in head:
            self.close()
        return reply

    def close(self) -> None:
        if self._streams:
            self._streams[1].transport.abort()
        self._streams = None


def clients(port: int, count: int, behave: Callable[[Connection], Awaitable[None]]) -> float:
    """Run them all to their end, and return the seconds that it took."""

    async def one() -> None:
        connection = Connection(port)
        await behave(connection)
        connection.close()

    async def everyone() -> float:
        started = perf_counter()
        await asyncio.gather(*(one() for _ in range(count)))
        return perf_counter() - started

    return asyncio.run(everyone())


def drain(
    port: int, count: int, path: str, bodies: Iterable[Json], reconnects: bool = False
) -> tuple[list[Reply], float]:
    """Each of `count` clients sends the next body as soon as it has had its last reply."""
    remaining, replies = iter(bodies), []

    async def behave(connection: Connection) -> None:
        for body in remaining:
            replies.append(reply := await connection.post(path, body))
            if reply.status != 200:
                raise RuntimeError(f"{reply.status}: {reply.body[:300]!r}")
            if reconnects:
                connection.close()

    return replies, clients(port, count, behave)
