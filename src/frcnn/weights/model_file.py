"""The model file: one safetensors file with the weights, the specification and the class names."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from frcnn.config.changes import Changes, from_tree, plain_changes, with_changes
from frcnn.config.presets import has_edge_head
from frcnn.config.published import RELEASED
from frcnn.config.spec import ModelSpec
from frcnn.inference.thresholds import BestThresholds
from frcnn.model.network import Network
from frcnn.structures.calibration import Calibration
from frcnn.structures.provenance import Provenance
from frcnn.utils.errors import ModelError, SettingError
from frcnn.utils.files import write_durably
from frcnn.weights.hub import fetch_checked
from frcnn.weights.migrations import migrated_spec, migrated_tensors
from frcnn.weights.pretrained import Weights, load_pretrained

FORMAT_VERSION = 5
MODEL_NAME = "model.safetensors"
MASK_HEAD = "head.mask_head."
_KEY = "frcnn"


class _Version(msgspec.Struct):
    format_version: int


class Header(_Version):
    spec: ModelSpec
    classes: tuple[str, ...]
    backbone_sha256: str = ""
    """If given, the file leaves the backbone out, and this is the checksum of `spec.backbone.weights`."""
    provenance: Provenance = Provenance()
    best_thresholds: BestThresholds = {}
    calibration: Calibration = Calibration()


def save_model(network: Network, path: Path, backbone_sha256: str = "") -> None:
    """Write a model. Given its frozen backbone's checksum, write only the rest, in half precision."""
    header = msgspec.json.encode(
        Header(
            FORMAT_VERSION,
            network.spec,
            network.classes,
            backbone_sha256,
            network.provenance,
            network.best_thresholds,
            network.calibration,
        )
    )
    tensors = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    if backbone_sha256:
        left_out = backbone_tensors(network)
        tensors = {name: tensor.half() for name, tensor in tensors.items() if name not in left_out}
    write_durably(path, save(tensors, {_KEY: header.decode()}))


def read_header(path: Path) -> Header:
    """What a model file, or the one in a run's folder, says of itself."""
    with _reading(path) as path, safe_open(path, "pt") as file:
        if (text := (file.metadata() or {}).get(_KEY)) is None:
            raise ModelError(f"{path} holds weights, but is not a model that frcnn wrote; try `frcnn import`")
        if (version := msgspec.json.decode(text, type=_Version).format_version) > FORMAT_VERSION:
            raise ModelError(f"{path} has format {version}, which needs a newer frcnn; upgrade it")
        header = msgspec.json.decode(text, type=dict[str, Any])
        stored = msgspec.convert(header.get("spec"), dict[str, Any])
        is_current = version == FORMAT_VERSION
        spec = from_tree(stored, ModelSpec) if is_current else migrated_spec(stored, version, file.get_tensor)
        return msgspec.convert(header | {"spec": spec}, Header)


def is_model_file(path: Path) -> bool:
    try:
        read_header(path)
    except ModelError:
        return False
    return True


def has_mask_head(path: Path) -> bool:
    """The built-in model's file holds one, although its specification leaves it off."""
    with _reading(path) as path, safe_open(path, "pt") as file:
        return any(name.startswith(MASK_HEAD) for name in file.keys())  # noqa: SIM118 (it is no mapping)


def load_model(path: Path, changes: Changes | None = None) -> Network:
    """Load a model file, or the one in a run's folder, with changes to settings that need no training."""
    header = read_header(path)
    changes = changes or {}
    if "head.rpn.post_nms_top_k" in plain_changes(changes):  # a cap that is asked for is meant
        changes = {"head.rpn.crowd_score": 1, **changes}
    spec = with_changes(header.spec, changes)
    if spec.head.type_name != header.spec.head.type_name:
        raise ModelError(f"the settings change the head of {path}, which only training can do")
    learned = header.spec.head.learned_proposals
    wanted = spec.head.learned_proposals
    if wanted and wanted != learned:
        raise ModelError(
            f"{path} has no layers for proposals by the method {wanted}, so they would be untrained"
        )
    if spec.head.mask_head.enabled and not has_mask_head(path):
        raise ModelError(f"{path} has no mask head; train a model on labels that have outlines")
    with _reading(path) as path:
        tensors = read_tensors(path)
        # The random first weights are thrown away, and must not advance the caller's generator.
        with torch.random.fork_rng(devices=[]):
            network = Network(spec, header.classes)
        network.provenance = header.provenance
        network.best_thresholds = header.best_thresholds
        network.calibration = header.calibration
        if header.backbone_sha256:
            load_pretrained(network, fetch_checked(header.spec.backbone.weights, header.backbone_sha256))
            tensors |= backbone_tensors(network)
        if not spec.head.mask_head.enabled:
            tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(MASK_HEAD)}
        drops_edge_head = has_edge_head(header.spec) and not has_edge_head(spec)
        drops_branch = header.spec.head.branch_names > spec.head.branch_names
        if drops_edge_head or drops_branch or (learned and not wanted):
            tensors = {name: tensors[name] for name in tensors.keys() & network.state_dict().keys()}
        try:
            network.load_state_dict(tensors)
        except RuntimeError as error:
            if spec != header.spec:
                raise ModelError(
                    f"the settings change layers of {path}, which only training can do"
                ) from error
            raise
    return network


def read_tensors(path: Path) -> Weights:
    """A model file's tensors, under today's names."""
    header = read_header(path)
    tensors = load_file(path)
    # A sum is not finite if any of its terms is not, and takes far less time than testing each.
    if broken := [name for name, tensor in tensors.items() if not tensor.sum(dtype=torch.float32).isfinite()]:
        raise ModelError(
            f"{path} holds weights that are not finite, such as {broken[0]}; train the model again"
        )
    return migrated_tensors(tensors, header.spec) if header.format_version < 3 else tensors


def backbone_tensors(network: Network) -> Weights:
    shared = {id(tensor) for tensor in network.backbone.state_dict(keep_vars=True).values()}
    return {
        name: tensor for name, tensor in network.state_dict(keep_vars=True).items() if id(tensor) in shared
    }


@contextmanager
def _reading(path: Path) -> Iterator[Path]:
    if (path / "config.json").is_file() and not (path / "settings.json").exists():
        raise ModelError(f"{path} is the folder of one of transformers' models, which needs --words")
    path = path / MODEL_NAME if path.is_dir() else path
    if not path.exists():
        names = f"; the released models are {', '.join(RELEASED)}" if "rcnn_" in path.name else ""
        if "builtin" in re.sub(r"[\W_]", "", path.name.lower()):
            names = "; the built-in models are builtin and builtin-fast"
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
