"""What a report is about."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from pathlib import PurePath

from frcnn.data.dataset import Dataset
from frcnn.evaluation.protocols import Protocol
from frcnn.evaluation.results import DetectorResults


@dataclass(frozen=True)
class ReportInput:
    dataset: Dataset
    """The scored images alone."""
    entries: Sequence[DetectorResults]
    protocol: Protocol
    options: Mapping[str, object]
    """The scoring options by their flags."""
    split: str | None = None
    left_out: Mapping[str, int] = field(default_factory=dict)
    """How many images were not scored, by the words that say which."""
    warnings: list[str] = field(default_factory=list)
    has_files: bool = True

    @property
    def title(self) -> str:
        return PurePath(os.path.normpath(self.dataset.path.absolute())).name

    def image_name(self, image: int) -> str:
        """An image's path from the folder that holds them all, so that no two have one name."""
        return PurePath(*self.dataset.samples[image].path.parts[self._shared_folders :]).as_posix()

    @cached_property
    def _shared_folders(self) -> int:
        folders = {sample.path.parts[:-1] for sample in self.dataset.samples}
        levels = zip(*folders, strict=False)
        return len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
