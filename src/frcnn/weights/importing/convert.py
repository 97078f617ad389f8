"""Making our network of another library's Faster R-CNN, Mask R-CNN, Keypoint R-CNN or SSD."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from http.client import HTTPException
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import nn
from torchvision.models import get_model_weights

from frcnn.config.changes import Changes, with_changes
from frcnn.config.presets import MASKS
from frcnn.config.published import KEYPOINT_HEAD
from frcnn.config.settings import from_paper
from frcnn.config.spec import ModelSpec
from frcnn.model.network import Network
from frcnn.structures.keypoints import COCO_PERSON, Skeleton
from frcnn.utils.console import log
from frcnn.utils.errors import ModelError, SettingError
from frcnn.weights.hub import retried, sha256_of
from frcnn.weights.importing.foreign import read_tensors
from frcnn.weights.importing.layouts import Detectron2, FasterRcnnLayout, Layout, PixelFormat, Torchvision
from frcnn.weights.model_file import is_model_file
from frcnn.weights.pretrained import BATCH_COUNTER, Weights

_NO_WEIGHTS = re.compile(rf"{BATCH_COUNTER}|cell_anchors")
_MASKS_AND_POINTS = re.compile(r"roi_heads\.(mask|keypoint)_")
_NO_CLASS = ("", "n/a")
_BACKGROUND = re.compile(r"_*(background|bg)_*", re.IGNORECASE)
_ANCHOR_OUTPUTS = re.compile(r"rpn.head\.(cls_logits|objectness_logits)")
_KEYS_SHOWN = 4
# These released weights were trained without an epsilon in their norms, which their file does not say.
_WITHOUT_EPSILON = ("fasterrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn", "keypointrcnn_resnet50_fpn")
_NO_EPSILON = {"backbone.norm_epsilon": 0}


def import_checkpoint(
    path: Path, preset: str | None, names: Sequence[str] | None, changes: Changes, pixels: PixelFormat
) -> tuple[Network, PixelFormat]:
    """The network, and the pixels that the checkpoint was taken to expect."""
    if is_model_file(path):
        raise ModelError(f"{path} is a model of frcnn already; give it to --model as it is")
    tensors = read_tensors(path)
    # A released file's name ends in the start of its checksum.
    checksum = sha256_of(path)[:8]
    if any(Path(get_model_weights(name).COCO_V1.url).stem.endswith(checksum) for name in _WITHOUT_EPSILON):
        changes = {**_NO_EPSILON, **changes}
    return _convert(tensors, str(path), preset, names, changes, pixels)


def import_released(name: str) -> Network:
    """One of torchvision's COCO models, which its own loader downloads and checks."""
    released = get_model_weights(name).COCO_V1
    try:
        tensors = retried(lambda: released.get_state_dict(check_hash=True, weights_only=True), name)
    except (OSError, RuntimeError, HTTPException) as error:
        raise ModelError(
            f"{name} could not be downloaded ({error}). Fetch {released.url} and put it in "
            f"{Path(torch.hub.get_dir()) / 'checkpoints'}"
        ) from error
    changes = _NO_EPSILON if name in _WITHOUT_EPSILON else {}
    network, _ = _convert(tensors, name, name, released.meta["categories"], changes, PixelFormat())
    return network


def _convert(
    tensors: Weights,
    source: str,
    preset: str | None,
    names: Sequence[str] | None,
    changes: Changes,
    pixels: PixelFormat,
) -> tuple[Network, PixelFormat]:
    layout = _layout(tensors, source)
    spec = _chosen(layout.candidates(), source, preset)
    names = _row_names(layout, names, source)
    named = [row for row, name in enumerate(names, 1) if name.casefold() not in _NO_CLASS]
    spare = sorted(set(range(1, 1 + len(names))) - set(named))
    pixels = pixels.filled_from(layout.usual_pixels)
    implied = {
        layout.spare_logits: len(spare),
        MASKS: layout.has_mask_head,
        **pixels.as_changes(layout.pixel_scale),
    }
    if count := layout.keypoint_count:  # a checkpoint does not name its points
        skeleton = COCO_PERSON if count == len(COCO_PERSON.names) else Skeleton.numbered(count)
        implied["head.keypoint_head"] = replace(KEYPOINT_HEAD, names=skeleton.names, links=skeleton.links)
    spec = with_changes(with_changes(spec, implied), changes)
    with torch.random.fork_rng(devices=[]):
        network = Network(spec, [names[row - 1] for row in named])
    layout.fill(network, [0, *named, *spare])
    if pixels.channel_order == "BGR":
        first_layer = next(layer for layer in network.backbone.modules() if isinstance(layer, nn.Conv2d))
        first_layer.weight.data = first_layer.weight.data.flip(1)
    _check_fit(layout, source)
    return network, pixels


def _check_fit(layout: Layout, source: str) -> None:
    missing = layout.missing
    misshapen = layout.misshapen
    unknown = sorted(key for key in layout.unread if not _NO_WEIGHTS.search(key))
    if any(map(_MASKS_AND_POINTS.match, unknown)):
        log.warning("%s also has a head for keypoints or masks that is not imported", source)
    unknown = [key for key in unknown if not _MASKS_AND_POINTS.match(key)]
    faults = {"it lacks": missing, "these have other shapes:": misshapen, "these have no place:": unknown}
    if said := [f"{what} {_some(keys)}" for what, keys in faults.items() if keys]:
        if any(map(_ANCHOR_OUTPUTS.search, misshapen)):
            said.append(
                "if it has other anchors, give them with --set head.anchors.sizes and head.anchors.ratios"
            )
        raise ModelError(
            f"{source} does not fit the layout of {' or '.join(layout.candidates())}: {'; '.join(said)}"
        )


def _layout(tensors: Weights, source: str) -> Layout:
    """The detector's own tensors, out of whatever a training script has wrapped them in."""
    ssd = from_paper("torchvision_ssd:TorchvisionSsd")
    is_ssd = any(key.endswith(ssd.mark) for key in tensors)
    mark, axes = (ssd.mark, 1) if is_ssd else (FasterRcnnLayout.mark, 2)
    prefixes = [
        key.removesuffix(mark)
        for key, tensor in tensors.items()
        if key.endswith(mark) and tensor.ndim == axes
    ]
    if not prefixes:
        found = f"its keys are {_some(tensors)}" if tensors else "it holds no tensors"
        raise ModelError(
            f"{source} is no Faster R-CNN of torchvision or Detectron2, and no ssd300_vgg16: "
            f"it lacks {mark}, and {found}"
        )
    prefix = min(prefixes, key=len)  # the model itself, and not a moving average of it
    if len(prefixes) > 1:
        log.warning("%s holds %d models; the one under %r was taken", source, len(prefixes), prefix[:-1])
    parts = ("backbone.", "rpn.", "proposal_generator.", "roi_heads.", "pixel_", *["head."] * is_ssd)
    detector = {
        key.removeprefix(prefix): tensor
        for key, tensor in tensors.items()
        if key.startswith(tuple(prefix + part for part in parts))
    }
    if is_ssd:
        return ssd(detector)
    is_detectron2 = any(key.startswith("proposal_generator.") for key in detector)
    return Detectron2(detector) if is_detectron2 else Torchvision(detector)


def _chosen(candidates: Mapping[str, ModelSpec], source: str, preset: str | None) -> ModelSpec:
    wanted = (preset or "").lower().replace("-", "_")
    wanted = re.sub("(mask|keypoint)rcnn", "fasterrcnn", wanted)
    fitting = [
        spec for name, spec in candidates.items() if name.endswith(wanted) or name == f"{wanted}_vgg16"
    ]
    if len(fitting) != 1:
        fault = f"is no {preset}" if not fitting else "has a layout that two models share"
        raise SettingError(f"{source} {fault}; give --preset {' or '.join(candidates)}")
    return fitting[0]


def _row_names(layout: Layout, names: Sequence[str] | None, source: str) -> Sequence[str]:
    """A name for each of the checkpoint's classes, of which those that it never learned are `N/A`."""
    count = layout.class_count
    if names is None:
        return [str(layout.first_label + label) for label in range(count)]
    names = _without_background(names, count)
    coco = get_model_weights("fasterrcnn_resnet50_fpn").COCO_V1.meta["categories"][1:]
    used = [name.casefold() not in _NO_CLASS for name in coco]
    if (count, len(names)) == (len(used), sum(used)):  # COCO's 80 names, for rows that go by its ids
        remaining = iter(names)
        names = [next(remaining) if is_used else "N/A" for is_used in used]
    if len(names) != count:
        raise SettingError(
            f"{source} has {count} classes besides background, but {len(names)} names were given: "
            f"{_some(map(repr, names))}"
        )
    real = Counter(name for name in names if name.casefold() not in _NO_CLASS)
    if not real:
        raise SettingError("every class is named N/A; give at least one a name")
    if repeated := [name for name, times in real.items() if times > 1]:
        raise SettingError(f"the class name {repeated[0]!r} is given more than once")
    return names


def _without_background(names: Sequence[str], count: int) -> Sequence[str]:
    """Background may be listed first or last, by that name or, in a list that is one too long, as N/A."""

    def is_background(name: str) -> bool:
        return bool(_BACKGROUND.fullmatch(name)) or (len(names) == count + 1 and name.casefold() in _NO_CLASS)

    if names and is_background(names[0]):
        return names[1:]
    return names[:-1] if names and is_background(names[-1]) else names


def _some(keys: Iterable[str]) -> str:
    listed = list(dict.fromkeys(keys))
    rest = len(listed) - _KEYS_SHOWN
    return ", ".join(listed[:_KEYS_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
