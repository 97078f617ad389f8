"""Early stopping: telling when more training has ceased to help, and winding the run down."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_MIN_GAIN = 0.002  # of AP; less is noise
_MIN_VALIDATIONS = 5
_COOLDOWN_FRACTION = 0.25  # of the time spent so far


def has_plateaued(records: Sequence[Mapping[str, float]], patience: int) -> bool:
    """Whether validation AP has not risen for `patience` epochs, nor in the later half of the run so far."""
    validated = [record for record in records if "AP" in record]
    if not patience or not validated:
        return False
    last = validated[-1]["epoch"]
    recent = [record["AP"] for record in validated if record["epoch"] > min(last - patience, last / 2)]
    earlier = [record["AP"] for record in validated[: -len(recent)]]
    # A model that has found nothing yet has not stopped improving; it has not begun to.
    has_learned = max(earlier, default=0) > 0
    return has_learned and len(recent) >= _MIN_VALIDATIONS and max(recent) < max(earlier) + _MIN_GAIN


@dataclass(frozen=True)
class Cooldown:
    """The rest of the learning rate's schedule in less time, since much of the gain comes as it falls."""

    seconds: float
    """How long the run had trained when the cooldown began."""
    progress: float
    """How far along its schedule it was then."""

    def progress_at(self, seconds: float) -> float:
        done = (seconds - self.seconds) / (_COOLDOWN_FRACTION * self.seconds)
        return 1 if done >= 1 else self.progress + (1 - self.progress) * done
