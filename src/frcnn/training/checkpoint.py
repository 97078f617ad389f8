"""What a run needs in order to go on exactly where it stopped."""

import io
import signal
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from frcnn.training.budget import Budget
from frcnn.training.trainer import Hook, State, Trainer
from frcnn.utils.errors import TrainingError
from frcnn.utils.files import write_durably
from frcnn.weights.model_file import backbone_tensors

_CRC_BYTES = 4


@dataclass(frozen=True)
class Checkpoint:
    weights: dict[str, Tensor]
    """The parameters, but for those of a frozen backbone."""
    updater: Any
    """The state of the `OptimizerStep`."""
    states: Sequence[State]
    """For each process, as are the states of the generators."""
    generators: Sequence[Tensor]
    format_version: int = 2

    def restore(self, trainer: Trainer) -> None:
        """The trainer must have been made with this process's state."""
        trainer.network.load_state_dict(self.weights, strict=False)
        trainer.optimiser.load_state(self.updater)
        trainer.generator.set_state(self.generators[trainer.group.rank])
        if trainer.state.order_state:
            trainer.order_rng.bit_generator.state = trainer.state.order_state


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    buffer = io.BytesIO()
    torch.save(vars(checkpoint) | {"states": list(map(asdict, checkpoint.states))}, buffer)
    buffer.write(zlib.crc32(buffer.getvalue()).to_bytes(_CRC_BYTES))
    write_durably(path, buffer.getvalue())


def read_checkpoint(path: Path) -> Checkpoint | None:
    if not path.exists():
        return None
    data = path.read_bytes()
    if len(data) <= _CRC_BYTES or zlib.crc32(data[:-_CRC_BYTES]).to_bytes(_CRC_BYTES) != data[-_CRC_BYTES:]:
        raise TrainingError(
            f"{path} is damaged, and nothing was changed; train into another folder to start again"
        )
    content = {"format_version": 1} | torch.load(io.BytesIO(data[:-_CRC_BYTES]), "cpu", weights_only=True)
    # Format 1 called a phase a stage.
    states = [
        {"phase" if key == "stage" else key: state[key] for key in state} for state in content.pop("states")
    ]
    return Checkpoint(**content, states=[State(**state) for state in states])


@dataclass
class Stop:
    patient: bool = False
    """Whether a first signal only asks, so that the loop can save before it stops."""
    asked: bool = False


@contextmanager
def stopping() -> Iterator[Stop]:
    """Make SIGTERM do what Ctrl-C does, and let both wait."""
    stop = Stop()

    def handle(*_: object) -> None:
        if stop.asked or not stop.patient:
            raise KeyboardInterrupt
        stop.asked = True

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    former = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in former.items():
            signal.signal(number, handler)
    if stop.asked:  # after the last step, and the caller may have more runs to start
        raise KeyboardInterrupt


class SaveCheckpoints(Hook):
    """Saves every `checkpoint_seconds`, and before a signal stops the run."""

    def __init__(self, path: Path, stop: Stop) -> None:
        self._path = path
        self.stop = stop
        self._pause = Budget(
            seconds=0
        )  # the first is written at once, to keep the work that went into the cache

    def after_step(self, trainer: Trainer) -> None:
        if trainer.is_finished:
            return
        votes = trainer.group.all_gather((self._pause.is_spent, self.stop.asked))
        is_due, must_stop = map(any, zip(*votes, strict=True))
        if is_due or must_stop:
            trainer.state.training_seconds = trainer.clock.seconds()
            self.save(trainer)
        if must_stop:
            raise KeyboardInterrupt

    def save(self, trainer: Trainer) -> None:
        trainer.state.seconds = trainer.budget.elapsed()
        states = trainer.group.all_gather(trainer.state)
        generators = trainer.group.all_gather(trainer.generator.get_state())
        if trainer.group.is_rank_zero:
            frozen = {} if trainer.recipe.trained_stages else backbone_tensors(trainer.network)
            parameters = trainer.network.named_parameters()
            weights = {name: weight.detach() for name, weight in parameters if name not in frozen}
            write_checkpoint(self._path, Checkpoint(weights, trainer.optimiser.state(), states, generators))
        self._pause = Budget(seconds=trainer.recipe.checkpoint_seconds)
