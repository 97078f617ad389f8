"""Reading the tensors of another library's checkpoint. It is a pickle, and none of its code is run."""

import pickle
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from frcnn.utils.errors import ModelError
from frcnn.weights.pretrained import Weights

_MAX_DEPTH = 12


class _Record:
    """Stands in for a NumPy object, and only notes what it was made of."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def tensor(self) -> torch.Tensor | None:
        """The array that this describes, in either of the ways that NumPy pickles one."""
        match self.state, self.arguments:
            case (_, shape, _Record() as dtype, fortran, data), _:
                order = "F" if fortran else "C"
            case None, (data, _Record() as dtype, shape, order):
                pass
            case _:
                return None
        if dtype.arguments[0] not in ("f2", "f4", "f8"):
            return None
        data = data.encode("latin-1") if isinstance(data, str) else data  # as Python 2 wrote bytes
        return torch.from_numpy(np.frombuffer(data, dtype.arguments[0]).reshape(shape, order=order).copy())


class _Inert:
    """Stands in for any other class or function, and makes an empty mapping whatever it is given."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def _stand_in(name: str) -> type:
    return _Record if name.startswith("numpy") else _Inert


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Protocol 2 writes bytes as a call that encodes text, which a `_Record` does itself.
        return (lambda text, _: text) if (module, name) == ("_codecs", "encode") else _stand_in(module)


def read_tensors(path: Path) -> Weights:
    """Every tensor in the file, by the dotted path that leads to it."""
    if not path.is_file():
        raise ModelError(
            f"{path} {'is a folder; name the checkpoint in it' if path.is_dir() else 'does not exist'}"
        )
    try:
        return dict(_tensors(_content(path), "", set()))
    except Exception as error:  # a damaged pickle can raise anything
        raise ModelError(
            f"{path} is damaged, or is not a checkpoint that can be read without running code from it "
            f"({type(error).__name__}); save the model's state_dict() alone"
        ) from error


def _content(path: Path) -> object:
    if path.suffix.lower() == ".safetensors":
        return load_file(path)
    zipped = zipfile.is_zipfile(path)
    if path.suffix.lower() == ".pkl" and not zipped:
        with path.open("rb") as file:
            return _Unpickler(file, encoding="latin-1").load()
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else ["argparse.Namespace"]
    with (
        torch.serialization.safe_globals([(_stand_in(name), name) for name in names]),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # about the pickle's protocol
        return torch.load(path, "cpu", weights_only=True)


def _tensors(content: object, name: str, seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(content, _Record):
        content = content.tensor()
    if isinstance(content, torch.Tensor):
        yield name[:-1], content.detach()
    elif isinstance(content, Mapping) and id(content) not in seen and name.count(".") < _MAX_DEPTH:
        seen.add(id(content))
        for key, value in content.items():
            yield from _tensors(value, f"{name}{key}.", seen)
        for part in ("_parameters", "_buffers", "_modules"):  # of a model that was saved whole
            yield from _tensors(getattr(content, part, None), name, seen)
