"""The processes that share a job under torchrun. A process that runs alone is a group of one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_ITEMS_PER_TURN = 8


class ProcessGroup:
    """A group of one. `model.distributed` has the subclass for several, which needs PyTorch."""

    rank = 0
    size = 1

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the one process that writes the files and prints the results."""
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Every process's value, in order of rank. All must call this together."""
        return [value]

    def guard(self) -> AbstractContextManager[None]:
        """Turns the loss of another process into our own error."""
        return nullcontext()

    def from_rank_zero(self, job: Callable[[], T]) -> T:
        """Do a job on rank 0 alone, and give its result to every process."""
        return self.all_gather([job()] if self.is_rank_zero else [])[0][0]

    def map_sharded(self, job: Callable[[Sequence[T]], Iterable[R]], items: Sequence[T]) -> Iterator[R]:
        """Do a job on the items, each process on some of them, and give all the results in order."""
        if self.size == 1:
            yield from job(items)
            return
        for start in range(0, len(items), self.size * _ITEMS_PER_TURN):
            first = start + self.rank * _ITEMS_PER_TURN
            for results in self.all_gather(list(job(items[first : first + _ITEMS_PER_TURN]))):
                yield from results
