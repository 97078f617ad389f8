"""A run's time: how it is shared out, and how much has gone. Nothing else in training reads the clock."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

from frcnn.utils.errors import SettingError

DEFAULT_MINUTES = 10.0
MIN_IMAGES = 16
"""So many images are trained and validated on, however short the time."""

# The most that each job gets of the time that is left when it starts. Caching has `cache.time_fraction`.
FOR_CHECKING = 0.05  # decoding the images of one split
FOR_THE_TEACHER = 0.3
FOR_WORDS = 0.4  # more, since there may be no labels but those
FOR_CUTTING = 0.05  # the tiles of one split
FOR_VALIDATION = 0.05  # one validation, and all of them together
FOR_STAND_INS = 0.05  # calibrating on training images
FOR_A_SMALLER_SIZE = 0.04
CLOSING_SECONDS = 3

_COOLDOWN_FRACTION = 0.25  # of the time spent so far
_MAX_TIMED_EPOCHS = 200  # a few images are learned long before the time is up
_MAX_LENGTH = 10**9


@dataclass(frozen=True)
class Budget:
    """A number of epochs, or a number of seconds counted from `started`. With neither, it never runs out."""

    epochs: int | None = None
    seconds: float = math.inf
    started: float = field(default_factory=lambda: time.monotonic())

    @classmethod
    def of(cls, epochs: int | None = None, minutes: float | None = None) -> Self:
        """The budget that a user's options stand for."""
        if epochs is not None and minutes is not None:
            raise SettingError("give the epochs or the minutes, not both")
        for name, value in (("epochs", epochs), ("minutes", minutes)):
            if value is not None and not 0 < value <= _MAX_LENGTH:
                raise SettingError(f"the {name} must be more than 0 and at most {_MAX_LENGTH:,}, not {value}")
        return cls(epochs) if epochs else cls(seconds=60 * (minutes or DEFAULT_MINUTES))

    @property
    def timed(self) -> bool:
        return self.seconds < math.inf

    @property
    def is_spent(self) -> bool:
        return not self.seconds_left()

    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def seconds_left(self) -> float:
        return max(self.seconds - self.elapsed(), 0)

    def share(self, fraction: float, spent: float = 0) -> Self:
        """A budget that ends when this fraction of the time that is left has gone.

        A job that goes on after a stop has `spent` some of its share already.
        """
        return replace(self, seconds=self.elapsed() - spent + fraction * (self.seconds_left() + spent))

    def with_elapsed(self, seconds: float) -> Self:
        """The same budget, of which this much has gone by now."""
        return replace(self, started=time.monotonic() - seconds)


class Clock:
    """Tells the progress of training, from 0 to 1, by whichever of the time and the epochs runs out first."""

    def __init__(self, budget: Budget, earlier_seconds: float = 0) -> None:
        self._budget = budget
        self.seconds = budget.with_elapsed(earlier_seconds).elapsed
        """Gives the time since the first step."""

    def progress(
        self, epoch: float, reserve: float = 0, cooldown: tuple[float, float] | None = None
    ) -> float:
        """`reserve` is the seconds to leave for the work after the last step.

        `cooldown` is the time and the progress at which the run stopped improving. The rest of the schedule
        is then hurried through, and not dropped, since much of the gain comes as the learning rate falls.
        """
        spent = self.seconds()
        left = self._budget.seconds_left() - reserve
        by_time = spent / (spent + left) if left > 0 else 1
        progress = max(by_time, epoch / (self._budget.epochs or _MAX_TIMED_EPOCHS))
        if cooldown:
            began, first = cooldown
            progress = max(progress, first + (1 - first) * (spent - began) / (_COOLDOWN_FRACTION * began))
        return min(progress, 1)


def seconds_for(job: Callable[..., object], *arguments: object) -> float:
    """How long a trial takes. It is never 0, so that it can divide."""
    stopwatch = Budget()
    job(*arguments)
    return max(stopwatch.elapsed(), 1e-6)
