"""How long a run is, and how far along it is."""

import math
import time
from dataclasses import dataclass, field

from frcnn.utils.errors import SettingError

DEFAULT_MINUTES = 10.0
MIN_IMAGES = 16
"""So many images are trained and validated on, however short the time."""
# A few images are learned long before the time is up.
_MAX_TIMED_EPOCHS = 200
_MAX_LENGTH = 10**9


@dataclass(frozen=True)
class Budget:
    """A number of epochs, or a number of minutes counted from `started`."""

    epochs: int | None = None
    minutes: float | None = None
    started: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if self.epochs is not None and self.minutes is not None:
            raise SettingError("give the epochs or the minutes, not both")
        for name, value in (("epochs", self.epochs), ("minutes", self.minutes)):
            if value is not None and not 0 < value <= _MAX_LENGTH:
                raise SettingError(f"the {name} must be more than 0 and at most {_MAX_LENGTH:,}, not {value}")

    @property
    def timed(self) -> bool:
        return self.epochs is None

    @property
    def total_minutes(self) -> float:
        return (self.minutes or DEFAULT_MINUTES) if self.timed else math.inf

    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def seconds_left(self) -> float:
        return 60 * self.total_minutes - self.elapsed()


class Clock:
    """Tells the loop's progress, from 0 to 1, by whichever of the time and the epochs runs out first."""

    def __init__(self, budget: Budget, earlier: float) -> None:
        self._budget = budget
        self._start = time.monotonic() - earlier

    def seconds(self) -> float:
        return time.monotonic() - self._start

    def progress(self, epoch: float, reserve: float) -> float:
        """`reserve` is the seconds to leave for the work after the last step."""
        spent = self.seconds()
        left = self._budget.seconds_left() - reserve
        by_time = spent / (spent + left) if left > 0 else 1
        return min(max(by_time, epoch / (self._budget.epochs or _MAX_TIMED_EPOCHS)), 1)
