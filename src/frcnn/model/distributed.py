"""Joining the other processes that torchrun has started."""

import atexit
import gc
import logging
import os
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

# Imported any later, as torchvision would, this module keeps the group for ever in its default arguments.
import torch.distributed.nn
from torch.nn.parallel import DistributedDataParallel

from frcnn.utils.console import console, log
from frcnn.utils.errors import FrcnnError
from frcnn.utils.process_group import ProcessGroup

T = TypeVar("T")

_PATIENCE = timedelta(days=365)


class TorchProcessGroup(ProcessGroup):
    """Making one joins the group. From then on only rank 0 shows notes and warnings."""

    def __init__(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        if not dist.is_initialized():
            with_nccl = torch.cuda.is_available() and dist.is_nccl_available()
            dist.init_process_group("cpu:gloo,cuda:nccl" if with_nccl else "gloo")
            atexit.register(_leave_group)
        # The others wait in `all_gather` while rank 0 works alone, as when a teacher labels for hours, so
        # that has its own group, without the usual timeout. A process that dies still closes its sockets.
        # A strong reference would keep gloo's threads alive after the group is left.
        group: Any = dist.new_group(backend="gloo", timeout=_PATIENCE)
        self._patient_group = weakref.ref(group)
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        if not self.is_rank_zero:
            console.quiet = True
            log.setLevel(logging.ERROR)

    def all_gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        with self.guard():
            dist.all_gather_object(values, value, self._patient_group())
        return values

    @contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            # Gloo's failures are plain RuntimeErrors, which name its source file.
            if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
                raise
            raise FrcnnError(
                f"process {self.rank} stops, since another has ended or cannot be reached"
            ) from error


def data_parallel(module: torch.nn.Module) -> DistributedDataParallel:
    # PyTorch warns, from C++ and past any filter, if the first step uses every parameter. No step uses this.
    module.register_parameter("unused", torch.nn.Parameter(next(module.parameters()).new_zeros(1)))
    with warnings.catch_warnings():
        # The argument that replaces it needs PyTorch 2.13.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
        # Some parameters get no gradient, such as those of a level from which no RoI is pooled.
        return DistributedDataParallel(module, broadcast_buffers=False, find_unused_parameters=True)


def _leave_group() -> None:
    """Free the group while Python still runs. Gloo's threads stop only when nothing refers to it, and
    one that lets go of a tensor during Python's shutdown aborts the process."""
    gc.collect()  # a finished training's DDP module may be garbage that still refers to it
    if dist.is_initialized():  # the user's program may have left already
        dist.destroy_process_group()
