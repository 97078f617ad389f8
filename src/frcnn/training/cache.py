"""A store for a frozen backbone's features, within budgets of memory and disk."""

import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from frcnn.core.console import log
from frcnn.core.files import replacing
from frcnn.core.recipe import Caching


class FeatureCache:
    """Holds lists of contiguous tensors. What is in memory is on disk too, for a resumed run to find."""

    def __init__(self, budgets: Caching, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._in_memory: dict[str, Sequence[Tensor]] = {}
        self._on_disk = {path.name for path in folder.glob("[!.]*")}
        self._unchecked = set(self._on_disk)
        used = sum((folder / name).stat().st_size for name in self._on_disk)
        self._memory_left = budgets.memory_gb * 1e9
        self._disk_left = min(budgets.disk_gb * 1e9, (shutil.disk_usage(folder).free + used) / 2) - used

    def __contains__(self, name: str) -> bool:
        return name in self._in_memory or name in self._on_disk

    def put(self, name: str, maps: Sequence[Tensor]) -> bool:
        """Keep the maps if there is room, and say whether there was."""
        if (size := sum(tensor.nbytes for tensor in maps)) <= self._disk_left:
            try:
                with replacing(self._folder / name) as draft:
                    draft.write_bytes(
                        save({str(n): own for n, own in enumerate(maps)}, {"crc": _checksum(maps)})
                    )
                self._on_disk.add(name)
                self._disk_left -= size
            except OSError as error:
                log.warning(
                    "features can no longer be cached on disk (%s); they will be computed again", error
                )
                self._disk_left = 0
        self._remember(name, maps)
        return name in self

    def get(self, name: str) -> Sequence[Tensor] | None:
        if name in self._in_memory or name not in self._on_disk:
            return self._in_memory.get(name)
        try:
            with safe_open(self._folder / name, "pt") as file:
                maps = [file.get_tensor(str(number)) for number in range(len(file.keys()))]
                if name in self._unchecked and file.metadata() != {"crc": _checksum(maps)}:
                    raise OSError("its checksum is wrong")
        except (SafetensorError, OSError) as error:
            log.warning("%s is damaged (%s); its features will be computed again", self._folder / name, error)
            self._on_disk.remove(name)
            return None
        finally:
            self._unchecked.discard(name)
        self._remember(name, maps)
        return maps

    def _remember(self, name: str, maps: Sequence[Tensor]) -> None:
        if (size := sum(tensor.nbytes for tensor in maps)) <= self._memory_left:
            self._memory_left -= size
            self._in_memory[name] = [tensor.clone() for tensor in maps]  # which frees them from their file


def _checksum(maps: Sequence[Tensor]) -> str:
    return " ".join(str(zlib.crc32(tensor.numpy().data)) for tensor in maps)
