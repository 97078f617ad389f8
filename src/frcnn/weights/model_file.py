"""The model file: one safetensors file with the weights, the specification and the class names."""

from pathlib import Path

import msgspec
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from frcnn.core.errors import ModelError, SettingError
from frcnn.core.files import write_durably
from frcnn.core.spec import ModelSpec
from frcnn.model.network import FasterRcnn

FORMAT_VERSION = 1
MODEL_NAME = "model.safetensors"
_KEY = "frcnn"


class _Version(msgspec.Struct):
    format_version: int


class _Header(_Version):
    spec: ModelSpec
    classes: tuple[str, ...]


def save_model(network: FasterRcnn, path: Path) -> None:
    header = msgspec.json.encode(_Header(FORMAT_VERSION, network.spec, network.classes)).decode()
    tensors = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    write_durably(path, save(tensors, {_KEY: header}))


def load_model(path: Path) -> FasterRcnn:
    """Load a model file, or the one in a run's folder."""
    path = path / MODEL_NAME if path.is_dir() else path
    if not path.exists():
        raise ModelError(f"{path} does not exist")
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(_KEY)
        if text is None:
            raise ModelError(f"{path} holds weights, but is not a model that frcnn wrote")
        if (version := msgspec.json.decode(text, type=_Version).format_version) > FORMAT_VERSION:
            raise ModelError(f"{path} has format {version}, which needs a newer frcnn; upgrade it")
        header = msgspec.json.decode(text, type=_Header)
        network = FasterRcnn(header.spec, header.classes)
        network.load_state_dict(load_file(path))
    except (SafetensorError, OSError, msgspec.DecodeError, SettingError, RuntimeError) as error:
        raise ModelError(
            f"{path} is damaged or is not a model file: {' '.join(str(error).split())[:200]}"
        ) from error
    return network
