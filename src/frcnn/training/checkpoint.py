"""What a run needs in order to go on exactly where it stopped."""

import io
import signal
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from frcnn.utils.errors import TrainingError
from frcnn.utils.files import write_durably

_CRC_BYTES = 4


@dataclass
class State:
    """One process's place in a run. Images are numbered as in its `Views`."""

    train: list[int]
    val: list[int]
    view_counts: dict[int, int]
    reserve: float = 0
    """Seconds to leave for the work after the last step."""
    epochs: int = 0
    steps: int = 0
    """Of the epoch that is under way."""
    progress: float = 0
    order_state: dict[str, Any] | None = None
    """The random state from which that epoch's order was drawn."""
    visits: dict[int, int] = field(default_factory=dict)
    losses: dict[str, list[float]] = field(default_factory=dict)
    """Since the last record."""
    records: list[dict[str, float]] = field(default_factory=list)
    best: float | None = None
    seconds: float = 0
    """Of the whole run. The two that follow count from the first step."""
    training_seconds: float = 0
    next_check: float = 0
    phase: int = 0
    cooldown: tuple[float, float] | None = None
    """The fields of the `Cooldown`, once the run has stopped improving."""


@dataclass(frozen=True)
class Checkpoint:
    weights: dict[str, Tensor]
    """The parameters, but for those of a frozen backbone."""
    updater: Any
    states: Sequence[State]
    """For each process, as are the states of the generators."""
    generators: Sequence[Tensor]
    format_version: int = 2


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
