"""The processes that share a job. Until `model.distributed` joins others, this one is alone."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_ITEMS_PER_TURN = 8


class Team:
    rank, size = 0, 1

    @property
    def leads(self) -> bool:
        """Whether this is the one process that writes the files and prints the results."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every member's value, in order of rank. All must call this together."""
        return [value]

    def guard(self) -> AbstractContextManager[None]:
        """Turns the loss of a member into our own error."""
        return nullcontext()

    def from_leader(self, job: Callable[[], T]) -> T:
        """What a job gives when the leader alone does it."""
        return self.gather([job()] if self.leads else [])[0][0]

    def share_out(self, job: Callable[[Sequence[T]], Iterable[R]], items: Sequence[T]) -> Iterator[R]:
        """Do a job on the items, each member on some, and give all the results in order."""
        if self.size == 1:
            yield from job(items)
            return
        for start in range(0, len(items), self.size * _ITEMS_PER_TURN):
            first = start + self.rank * _ITEMS_PER_TURN
            for results in self.gather(list(job(items[first : first + _ITEMS_PER_TURN]))):
                yield from results


_team = Team()


def team() -> Team:
    return _team


def set_team(joined: Team) -> None:
    global _team
    _team = joined
