"""The hooks that report on training, and those that end it early."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from frcnn.report.plots import plot_curves
from frcnn.training.budget import Budget
from frcnn.training.trainer import Hook, Record, Trainer
from frcnn.utils.console import log, note, progress_bar
from frcnn.utils.errors import SettingError, needing_extra
from frcnn.utils.files import write_text
from frcnn.utils.outputs import check_writable

_PLOT_SECONDS = 60  # a plot can take as long as a small dataset's epoch
_MIN_GAIN = 0.002  # of AP; less is noise
_MIN_VALIDATIONS = 5
_LAST_COOLDOWN = 0.7  # of the schedule; a later one would save next to no time


class ProgressBar(Hook):
    def __init__(self, name: str = "Training") -> None:
        self._name = name
        self._bar = progress_bar()
        self._task = self._bar.add_task(name, total=1)

    def after_step(self, trainer: Trainer) -> None:
        description = f"{self._name}, epoch {math.ceil(trainer.epoch)}"
        self._bar.update(self._task, completed=trainer.state.progress, description=description)
        if trainer.is_finished:
            self._bar.stop()
        else:
            self._bar.start()

    def close(self) -> None:
        self._bar.stop()


class WriteMetrics(Hook):
    """Writes every record as a line of JSON, and plots the curves now and then."""

    def __init__(self, metrics_path: Path, curves_path: Path) -> None:
        self._metrics_path = metrics_path
        self._curves_path = curves_path
        self._pause = Budget(seconds=_PLOT_SECONDS)

    def after_epoch(self, trainer: Trainer) -> None:
        if trainer.group.is_rank_zero:
            lines = (f"{json.dumps(_rounded(record))}\n" for record in trainer.state.records)
            write_text(self._metrics_path, "".join(lines))
            if self._pause.is_spent:
                self.after_training(trainer)

    def after_training(self, trainer: Trainer) -> None:
        if trainer.group.is_rank_zero:
            plot_curves(trainer.state.records, self._curves_path)
            self._pause = Budget(seconds=_PLOT_SECONDS)


class WriteTensorBoard(Hook):
    """Writes an event file with a scalar for each figure, against the number of images seen."""

    def __init__(self, folder: Path) -> None:
        with needing_extra("a TensorBoard log"):  # found out now, and not after the features are cached
            import tensorboard  # noqa: F401
        from torch.utils.tensorboard import SummaryWriter

        check_writable(folder)
        self._folder = folder
        self._writer: SummaryWriter | None = None
        self._written = 0

    def after_epoch(self, trainer: Trainer) -> None:
        from torch.utils.tensorboard import SummaryWriter

        if not trainer.group.is_rank_zero:
            return
        # A resumed run writes its whole history again. The purge hides what the earlier file holds.
        self._writer = self._writer or SummaryWriter(str(self._folder), purge_step=0)
        for record in trainer.state.records[self._written :]:
            for name in record.keys() - {"images_seen"}:
                self._writer.add_scalar(name, record[name], int(record["images_seen"]))
            self._written += 1
        self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()


class OnEpoch(Hook):
    """Gives each record to the user's function, which may end the run."""

    def __init__(self, function: Callable[[Record], object]) -> None:
        if not callable(function):
            raise SettingError(f"on_epoch must be a function that takes a record, not {function!r}")
        self._function = function
        self._has_ended_the_run = False

    def after_epoch(self, trainer: Trainer) -> None:
        if self._has_ended_the_run:
            return
        if not trainer.group.from_rank_zero(lambda: self.asks_to_stop(trainer.state.records[-1])):
            return
        if not trainer.has_detector:
            log.warning("on_epoch asked to stop, but there is no detector before the last phase")
        elif not trainer.is_finished:
            note(f"on_epoch ended the run after epoch {trainer.epoch:g}.")
            self._has_ended_the_run = True
            trainer.is_finished = True
            trainer.state.progress = 1

    def asks_to_stop(self, record: Record) -> bool:
        """Only True stops the run, since a logger's function may return anything else."""
        try:
            answer = self._function(_rounded(record))
        except StopIteration:
            return True
        return isinstance(answer, bool | np.bool_) and bool(answer)


class CoolDownOnPlateau(Hook):
    """Early stopping: starts the cooldown once more training has ceased to help."""

    def after_epoch(self, trainer: Trainer) -> None:
        state = trainer.state
        if state.cooldown or state.progress >= _LAST_COOLDOWN:
            return
        if has_plateaued(state.records, trainer.recipe.patience):
            state.cooldown = trainer.clock.seconds(), state.progress
            note(
                "The validation AP has stopped improving, so the learning rate now falls to zero "
                "and the run ends early. To use all the time, --set patience=0."
            )


def has_plateaued(records: Sequence[Record], patience: int) -> bool:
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


def _rounded(record: Record) -> Record:
    return {key: round(value, 5) for key, value in record.items()}
