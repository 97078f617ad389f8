"""A store for a frozen backbone's features, within budgets of memory and disk."""

import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch.utils.data
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from frcnn.config.recipe import Caching
from frcnn.utils.console import log
from frcnn.utils.files import replacing

Features = Sequence[NDArray[Any]]


class FeatureCache:
    """Holds lists of contiguous arrays. What is in memory is on disk too, for a resumed run to find."""

    def __init__(self, budgets: Caching, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._in_memory: dict[str, Features] = {}
        self._on_disk = {path.name for path in folder.glob("[!.]*")}
        self._unchecked = set(self._on_disk)
        used = sum((folder / name).stat().st_size for name in self._on_disk)
        self._memory_left = budgets.memory_gb * 1e9
        self._disk_left = min(budgets.disk_gb * 1e9, (shutil.disk_usage(folder).free + used) / 2) - used

    def __contains__(self, name: str) -> bool:
        return name in self._in_memory or name in self._on_disk

    def put(self, name: str, features: Features) -> bool:
        """Keep the features if there is room, and say whether there was."""
        if (size := _size(features)) <= self._disk_left:
            levels = {str(number): level for number, level in enumerate(features)}
            try:
                with replacing(self._folder / name) as draft:
                    draft.write_bytes(save(levels, {"crc": _checksum(features)}))
                self._on_disk.add(name)
                self._disk_left -= size
            except OSError as error:
                log.warning(
                    "features can no longer be cached on disk (%s); they will be computed again", error
                )
                self._disk_left = 0
        self._remember(name, features)
        return name in self

    def get(self, name: str) -> Features | None:
        if name in self._in_memory or name not in self._on_disk:
            return self._in_memory.get(name)
        try:
            # PyTorch's reader maps the file, where NumPy's would copy it.
            with safe_open(self._folder / name, "pt") as file:
                features = [file.get_tensor(str(number)).numpy() for number in range(len(file.keys()))]
                if name in self._unchecked and file.metadata() != {"crc": _checksum(features)}:
                    raise OSError("its checksum is wrong")
        except (SafetensorError, OSError) as error:
            log.warning("%s is damaged (%s); its features will be computed again", self._folder / name, error)
            self._on_disk.discard(name)
            return None
        finally:
            self._unchecked.discard(name)
        if not torch.utils.data.get_worker_info():  # or every worker would spend the memory budget again
            self._remember(name, features)
        return features

    def _remember(self, name: str, features: Features) -> None:
        if (size := _size(features)) <= self._memory_left:
            self._memory_left -= size
            self._in_memory[name] = [level.copy() for level in features]  # which frees them from their file


def _size(features: Features) -> int:
    return sum(level.nbytes for level in features)


def _checksum(features: Features) -> str:
    return " ".join(str(zlib.crc32(level.data)) for level in features)
