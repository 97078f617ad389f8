"""Handing a run's records to the user's own function, and to TensorBoard."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from frcnn.utils.errors import SettingError, needing_extra

Record = dict[str, float]
"""A line of `metrics.jsonl`."""
OnEpoch = Callable[[Record], object]


@dataclass(frozen=True)
class Hooks:
    """They change no weights, so a resumed run may have others."""

    on_epoch: OnEpoch | None = None
    log: str | None = None

    def __post_init__(self) -> None:
        if self.on_epoch is not None and not callable(self.on_epoch):
            raise SettingError(f"on_epoch must be a function that takes a record, not {self.on_epoch!r}")
        if self.log is not None and str(self.log).lower() != "tensorboard":
            raise SettingError(
                f"the log must be tensorboard, not {self.log!r}; for other tools, use on_epoch in Python"
            )
        if self.log:  # found out now, and not after the features are cached
            with needing_extra("a TensorBoard log"):
                import tensorboard  # noqa: F401

    def asks_to_stop(self, record: Mapping[str, float]) -> bool:
        """Call `on_epoch`. Only True stops the run, since a logger's function may return anything else."""
        try:
            answer = self.on_epoch(rounded(record)) if self.on_epoch else None
        except StopIteration:
            return True
        return isinstance(answer, bool | np.bool_) and bool(answer)


NO_HOOKS = Hooks()


def rounded(record: Mapping[str, float]) -> Record:
    return {key: round(value, 5) for key, value in record.items()}


class TensorBoardLog:
    """An event file with a scalar for each figure, against the number of images seen."""

    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # A resumed run writes its whole history again. The purge hides what the earlier file holds.
        self._writer = SummaryWriter(str(folder), purge_step=0)
        self._written = 0

    def write(self, records: Sequence[Mapping[str, float]]) -> None:
        for record in records[self._written :]:
            for name, value in record.items():
                if name != "images_seen":
                    self._writer.add_scalar(name, value, int(record["images_seen"]))
        self._written = len(records)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
