"""Taking in uploads within bounds of size, time and memory, and working through their queue."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

_UPLOAD_SECONDS = 60
_DISCARD_SECONDS = 2
T = TypeVar("T")


class Uploads:
    """Uploads that are still arriving share `room` bytes, and hold no place in the queue.

    When the room runs out, the one that has been silent for longest is refused. So a stalled upload never
    keeps another out.
    """

    def __init__(self, max_bytes: int, room: int) -> None:
        self._max_bytes = max_bytes
        self._room = room
        # Each upload is known by its deadline. The one that was heard from last comes last.
        self._sizes: dict[asyncio.Timeout, int] = {}

    async def receive(self, request: Request) -> tuple[str | None, bytes]:
        """The file's name and content."""
        self._check_size(int(request.headers.get("content-length", 0)))
        deadline = asyncio.timeout(_UPLOAD_SECONDS)
        self._sizes[deadline] = 0
        try:
            async with deadline:
                return await _file_in(request, self._body(request, deadline))
        except TimeoutError:
            if deadline not in self._sizes:
                raise _queue_is_full() from None
            raise HTTPException(408, f"the upload took more than {_UPLOAD_SECONDS} seconds") from None
        finally:
            self._sizes.pop(deadline, None)

    async def _body(self, request: Request, deadline: asyncio.Timeout) -> AsyncGenerator[bytes]:
        async for chunk in request.stream():
            if deadline not in self._sizes:
                raise _queue_is_full()
            self._sizes[deadline] = self._sizes.pop(deadline) + len(chunk)
            self._check_size(self._sizes[deadline])
            self._make_room()
            yield chunk

    def _make_room(self) -> None:
        while sum(self._sizes.values()) > self._room:
            stalest = next(deadline for deadline, size in self._sizes.items() if size)
            del self._sizes[stalest]
            if not stalest.expired():
                stalest.reschedule(0)

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise HTTPException(
                413,
                f"the upload is larger than the limit of {self._max_bytes:,} bytes; "
                "frcnn serve --max-megabytes raises it",
            )


async def _file_in(request: Request, body: AsyncGenerator[bytes]) -> tuple[str | None, bytes]:
    """The file is the whole body, or the one part of a form."""
    with suppress(MultiPartException, ValueError, ClientDisconnect):
        if not request.headers.get("content-type", "").lower().startswith("multipart/"):
            return None, b"".join([chunk async for chunk in body])
        form = await MultiPartParser(request.headers, body, max_files=1, max_fields=0).parse()
        for file in form.values():
            if isinstance(file, UploadFile):
                content = await file.read()
                await file.close()
                return file.filename, content
    raise HTTPException(
        400, "send the image as the body, or as the only part of a form; options go in the query"
    )


async def discard(request: Request) -> None:
    """Let the rest of a refused upload pass, or its sender would see a broken pipe and not the reason."""
    if request.headers.get("expect", "").lower() == "100-continue":
        return
    with suppress(TimeoutError):
        async with asyncio.timeout(_DISCARD_SECONDS):
            while not request._stream_consumed and (await request.receive()).get("more_body"):
                pass


def _queue_is_full() -> HTTPException:
    return HTTPException(
        503, "the queue is full; try again shortly, or raise frcnn serve --queue", {"Retry-After": "1"}
    )


class Worker:
    """A CPU gets one thread, since one image keeps every core busy. A GPU gets a batch's worth."""

    def __init__(self, queue: int, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads)
        self._places = asyncio.Semaphore(queue)
        # Jobs wait for this and not in the executor, which would keep the upload of a cancelled one.
        self._turn = asyncio.Semaphore(threads)

    def refuse_if_full(self) -> None:
        if self._places.locked():
            raise _queue_is_full()

    async def run(self, job: Callable[[], T], request: Request) -> T:
        """If the client leaves, its place is free at once, and its job is dropped unless it has begun."""
        self.refuse_if_full()
        async with self._places:
            result = asyncio.create_task(self._run_in_turn(job))
            # After the body, the only message that can come says that the client has left.
            departure = asyncio.ensure_future(request.receive())
            try:
                await asyncio.wait([result, departure], return_when=asyncio.FIRST_COMPLETED)
                if not result.done():
                    raise HTTPException(400, "the client has left")
                return result.result()
            finally:
                result.cancel()
                departure.cancel()

    async def _run_in_turn(self, job: Callable[[], T]) -> T:
        await self._turn.acquire()
        loop = asyncio.get_running_loop()
        running = loop.run_in_executor(self._threads, job)
        running.add_done_callback(self._end_turn)
        return await asyncio.shield(running)

    def _end_turn(self, running: "asyncio.Future[T]") -> None:
        running.exception()  # or asyncio would log the error of a job whose client has left
        self._turn.release()
