"""The queue of uploaded images, and the thread that works through it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import HTTPException, Request

T = TypeVar("T")


def queue_is_full() -> HTTPException:
    return HTTPException(
        503, "the queue is full; try again shortly, or raise frcnn serve --queue", {"Retry-After": "1"}
    )


class Worker:
    """One image at a time keeps every core busy, and only that image's pixels are in memory."""

    def __init__(self, queue: int) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._places = asyncio.Semaphore(queue)
        # Jobs wait for this and not in the executor, which would keep the upload of a cancelled one.
        self._turn = asyncio.Lock()

    def refuse_if_full(self) -> None:
        if self._places.locked():
            raise queue_is_full()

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
        running = loop.run_in_executor(self._thread, job)
        running.add_done_callback(self._end_turn)
        return await asyncio.shield(running)

    def _end_turn(self, running: "asyncio.Future[T]") -> None:
        running.exception()  # or asyncio would log the error of a job whose client has left
        self._turn.release()
