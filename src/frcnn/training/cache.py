"""A store for a frozen backbone's features: memory first, then disk, each within its budget."""

import os
import shutil
import tempfile
from collections.abc import Hashable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from frcnn.core.console import log
from frcnn.core.recipe import Caching


class FeatureCache:
    """Holds lists of contiguous float16 tensors."""

    def __init__(self, budgets: Caching, folder: Path) -> None:
        self._memory_left = budgets.memory_gb * 1e9
        self._disk_left = min(budgets.disk_gb * 1e9, shutil.disk_usage(folder).free / 2)
        self._in_memory: dict[Hashable, Sequence[Tensor]] = {}
        self._on_disk: dict[Hashable, tuple[int, list[torch.Size]]] = {}
        # The system removes this file however the run ends. It is read, not mapped, to spare memory.
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115

    def put(self, key: Hashable, maps: Sequence[Tensor]) -> bool:
        """Keep the maps if there is room, and say whether there was."""
        size = sum(tensor.nbytes for tensor in maps)
        if size <= self._memory_left:
            self._memory_left -= size
            self._in_memory[key] = maps
            return True
        if size > self._disk_left:
            return False
        try:
            start = self._file.seek(0, os.SEEK_END)
            if sum(self._file.write(tensor.numpy().data) for tensor in maps) < size:
                raise OSError("the disk is full")
        except OSError as error:
            log.warning("features can no longer be cached on disk (%s); they will be computed again", error)
            self._disk_left = 0
            return False
        self._disk_left -= size
        self._on_disk[key] = start, [tensor.shape for tensor in maps]
        return True

    def get(self, key: Hashable) -> Sequence[Tensor] | None:
        if key not in self._on_disk:
            return self._in_memory.get(key)
        start, shapes = self._on_disk[key]
        self._file.seek(start)
        maps = [torch.empty(shape, dtype=torch.float16) for shape in shapes]
        for tensor in maps:
            self._file.readinto(tensor.numpy().data)
        return maps

    def close(self) -> None:
        self._in_memory.clear()
        self._file.close()
