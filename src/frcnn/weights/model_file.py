"""The model file: one safetensors file with the weights, the specification and the class names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from frcnn.core.errors import ModelError, SettingError
from frcnn.core.files import write_durably
from frcnn.core.published import TORCHVISION
from frcnn.core.spec import ModelSpec
from frcnn.model.network import FasterRcnn
from frcnn.weights.pretrained import fetch_checked, load_pretrained

FORMAT_VERSION = 2
MODEL_NAME = "model.safetensors"
_KEY = "frcnn"


class _Version(msgspec.Struct):
    format_version: int


class Header(_Version):
    spec: ModelSpec
    classes: tuple[str, ...]
    backbone_sha256: str = ""
    """If given, the file leaves the backbone out, and this is the checksum of `spec.backbone.weights`."""


def save_model(network: FasterRcnn, path: Path, backbone_sha256: str = "") -> None:
    """Write a model. Given its frozen backbone's checksum, write only the rest, in half precision."""
    header = msgspec.json.encode(Header(FORMAT_VERSION, network.spec, network.classes, backbone_sha256))
    tensors = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    if backbone_sha256:
        tensors = {
            name: tensor if name.startswith("pixel_") else tensor.half()
            for name, tensor in tensors.items()
            if not name.startswith("backbone.")
        }
    write_durably(path, save(tensors, {_KEY: header.decode()}))


def read_header(path: Path) -> Header:
    """What a model file, or the one in a run's folder, says of itself."""
    with _reading(path) as path:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(_KEY)
        if text is None:
            raise ModelError(f"{path} holds weights, but is not a model that frcnn wrote; try `frcnn import`")
        if (version := msgspec.json.decode(text, type=_Version).format_version) > FORMAT_VERSION:
            raise ModelError(f"{path} has format {version}, which needs a newer frcnn; upgrade it")
        return msgspec.json.decode(text, type=Header)


def is_model_file(path: Path) -> bool:
    try:
        read_header(path)
    except ModelError:
        return False
    return True


def load_model(path: Path, spec: ModelSpec | None = None) -> FasterRcnn:
    """Load a model file, or the one in a run's folder. `spec` takes the place of its own."""
    header = read_header(path)
    changed = spec not in (None, header.spec)
    if spec and spec.proposals.method == "rpn" and header.spec.proposals.method != "rpn":
        raise ModelError(f"{path} learned from proposals that were not its RPN's, so that is untrained")
    with _reading(path) as path:
        network, tensors = FasterRcnn(spec or header.spec, header.classes), load_file(path)
        if header.backbone_sha256:
            load_pretrained(network, fetch_checked(header.spec.backbone.weights, header.backbone_sha256))
            tensors |= network.backbone.state_dict(prefix="backbone.")
        try:
            network.load_state_dict(tensors)
        except RuntimeError as error:
            if changed:
                raise ModelError(
                    f"the settings change layers of {path}, which only training can do"
                ) from error
            raise
    return network


@contextmanager
def _reading(path: Path) -> Iterator[Path]:
    path = path / MODEL_NAME if path.is_dir() else path
    if not path.exists():
        names = f"; the released models are {', '.join(TORCHVISION)}" if "rcnn_" in path.name else ""
        raise ModelError(f"{path} does not exist{names}")
    if path.suffix.lower() in (".pt", ".pth", ".pkl", ".ckpt"):
        raise ModelError(f"{path} is another library's checkpoint; convert it with `frcnn import`")
    if path.suffix.lower() == ".onnx":
        raise ModelError(
            f"{path} can only detect; for this, give the .safetensors file that it was made from"
        )
    try:
        yield path
    except (SafetensorError, OSError, msgspec.DecodeError, SettingError, RuntimeError) as error:
        raise ModelError(
            f"{path} is damaged or is not a model file: {' '.join(str(error).split())[:200]}"
        ) from error
