"""The one place that knows which process group this process is in."""

import os
import socket

from frcnn.utils.errors import SettingError
from frcnn.utils.process_group import ProcessGroup

_group = ProcessGroup()


def join_process_group(device: str) -> ProcessGroup:
    """Under torchrun, share the work from here on with the other processes, each on its own `device`."""
    global _group
    if _group.size == 1 and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        from frcnn.model.distributed import TorchProcessGroup

        _group = TorchProcessGroup()
    _refuse_shared_card(device)
    return _group


def _refuse_shared_card(device: str) -> None:
    # A card's number counts among those that the process can see on its own machine.
    place = socket.gethostname(), os.environ.get("GROUP_RANK"), os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = [card for card in _group.all_gather((device, place)) if card[0].startswith("cuda:")]
    if shared := [name for name, place in cards if cards.count((name, place)) > 1]:
        raise SettingError(
            f"--device {shared[0]} would put several processes on one card; give --device cuda, which gives "
            "each its own, and choose the cards with CUDA_VISIBLE_DEVICES"
        )


def joined_process_group() -> ProcessGroup:
    """A group of one, unless training or a command has joined the others."""
    return _group
