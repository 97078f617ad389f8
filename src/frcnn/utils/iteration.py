"""Grouping items, and reading them ahead of the work on them."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

K = TypeVar("K")
T = TypeVar("T")


def grouped(pairs: Iterable[tuple[K, T]]) -> dict[K, list[T]]:
    """Each key's values, in the order in which they come."""
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return dict(groups)


def read_ahead(items: Iterator[T], count: int) -> Iterator[T]:
    """The same items, of which another thread makes the next `count` while the caller works on the last."""
    with ThreadPoolExecutor(1) as reader:
        coming = deque(reader.submit(next, items, None) for _ in range(count))
        while (item := coming.popleft().result()) is not None:
            coming.append(reader.submit(next, items, None))
            yield item


def map_ahead(function: Callable[[K], T], items: Iterable[K], threads: int) -> Iterator[T]:
    """Like `map`, in so many threads. Unlike an executor's, it holds only a few results at a time."""
    if threads == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        coming: deque[Future[T]] = deque()
        for item in items:
            coming.append(pool.submit(function, item))
            if len(coming) > threads:
                yield coming.popleft().result()
        yield from (future.result() for future in coming)
