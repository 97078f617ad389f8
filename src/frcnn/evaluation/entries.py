"""One detector's results, with what a reader must know about where they came from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from frcnn.evaluation.results import Results
from frcnn.structures.boxes import Ints


@dataclass(frozen=True)
class Entry:
    name: str
    results: Results
    unknown_classes: tuple[str, ...] = ()
    """The detector's classes that the dataset lacks."""
    model_classes: frozenset[str] | None = None
    """The dataset's classes that a model has. Stored detections do not say which their detector had."""
    options: tuple[str, ...] = ()
    """The flags that a model was loaded with."""

    @property
    def is_model(self) -> bool:
        return self.model_classes is not None

    def lacking(self, objects: Mapping[str, int]) -> list[str]:
        """The classes that it cannot find, or never names. `objects` counts all the dataset's, in order."""
        if self.model_classes is not None:
            return [name for name, count in objects.items() if count and name not in self.model_classes]
        named = set(np.unique(self.results["label"]).tolist())
        return [name for label, (name, count) in enumerate(objects.items()) if count and label not in named]

    def narrowed(self, images: Ints) -> Self:
        """With only the results for these images, which are in rising order and are numbered anew."""
        results = self.results[np.isin(self.results["image"], images)]
        results["image"] = np.searchsorted(images, results["image"])
        return replace(self, results=results)
