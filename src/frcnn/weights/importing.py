"""Making our network of another library's Faster R-CNN."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from msgspec.structs import replace
from torchvision.models import get_model_weights

from frcnn.core.console import log
from frcnn.core.errors import ModelError, SettingError
from frcnn.core.presets import with_changes
from frcnn.core.spec import ModelSpec
from frcnn.model.network import FasterRcnn
from frcnn.weights.foreign import read_tensors
from frcnn.weights.layouts import MARK, Detectron2, Layout, Torchvision
from frcnn.weights.model_file import is_model_file
from frcnn.weights.pretrained import Weights, sha256_of

_COUNTER = "num_batches_tracked"
_NO_WEIGHTS = re.compile(rf"{_COUNTER}|cell_anchors")
_MASKS_AND_POINTS = re.compile(r"roi_heads\.(mask|keypoint)_")
_NO_CLASS = ("", "n/a")
_BACKGROUND = re.compile(r"_*(background|bg)_*", re.IGNORECASE)
_ANCHOR_OUTPUTS = re.compile(r"rpn.head\.(cls_logits|objectness_logits)")
_KEYS_SHOWN = 4
# These released weights were trained without an epsilon in their norms, which their file does not say.
_WITHOUT_EPSILON, _NO_EPSILON = "fasterrcnn_resnet50_fpn", {"backbone.norm_epsilon": 0}


def import_checkpoint(
    path: Path, preset: str | None, names: Sequence[str] | None, changes: Mapping[str, object]
) -> FasterRcnn:
    if is_model_file(path):
        raise ModelError(f"{path} is a model of frcnn already; give it to --model as it is")
    tensors = read_tensors(path)
    # A released file's name ends in the start of its checksum.
    if Path(get_model_weights(_WITHOUT_EPSILON).COCO_V1.url).stem.endswith(sha256_of(path)[:8]):
        changes = {**_NO_EPSILON, **changes}
    return _convert(tensors, str(path), preset, names, changes)


def import_released(name: str) -> FasterRcnn:
    """One of torchvision's COCO models, which its own loader downloads and checks."""
    released = get_model_weights(name).COCO_V1
    try:
        tensors = released.get_state_dict(progress=True, check_hash=True, weights_only=True)
    except (OSError, RuntimeError) as error:
        raise ModelError(
            f"{name} could not be downloaded ({error}). Fetch {released.url} and put it in "
            f"{Path(torch.hub.get_dir()) / 'checkpoints'}"
        ) from error
    return _convert(
        tensors, name, name, released.meta["categories"], _NO_EPSILON if name == _WITHOUT_EPSILON else {}
    )


def _convert(
    tensors: Weights,
    source: str,
    preset: str | None,
    names: Sequence[str] | None,
    changes: Mapping[str, object],
) -> FasterRcnn:
    layout = _layout(tensors, source)
    spec = _chosen(layout.candidates(), source, preset)
    names = _row_names(layout, names, source)
    named = [row for row, name in enumerate(names, 1) if name.casefold() not in _NO_CLASS]
    spare = sorted(set(range(1, 1 + len(names))) - set(named))
    spec = with_changes(replace(spec, head=replace(spec.head, spare_logits=len(spare))), changes)
    network = FasterRcnn(spec, [names[row - 1] for row in named])

    weights, missing, misshapen = network.state_dict(), [], []
    for name, own in weights.items():
        if name.endswith(_COUNTER) or (name.startswith("pixel_") and isinstance(layout, Torchvision)):
            continue
        unread = set(layout.unread)
        try:
            weights[name] = layout.tensor_for(name, network, [0, *named, *spare])
            fits = weights[name].shape == own.shape
        except KeyError as error:
            missing.append(error.args[0])
            continue
        except (RuntimeError, IndexError):  # from reshaping a tensor of another size
            fits = False
        misshapen += [] if fits else sorted(unread - layout.unread)
    unknown = sorted(key for key in layout.unread if not _NO_WEIGHTS.search(key))
    if any(map(_MASKS_AND_POINTS.match, unknown)):
        log.warning("%s also predicts masks or keypoints; only its boxes are imported", source)
    unknown = [key for key in unknown if not _MASKS_AND_POINTS.match(key)]
    faults = {"it lacks": missing, "these have other shapes:": misshapen, "these have no place:": unknown}
    if said := [f"{what} {_some(keys)}" for what, keys in faults.items() if keys]:
        if any(map(_ANCHOR_OUTPUTS.search, misshapen)):
            said.append("if it has anchors of its own, give them with --set anchors.sizes and anchors.ratios")
        raise ModelError(
            f"{source} does not fit the layout of {' or '.join(layout.candidates())}: {'; '.join(said)}"
        )
    network.load_state_dict(weights)
    return network


def _layout(tensors: Weights, source: str) -> Layout:
    """The detector's own tensors, out of whatever a training script has wrapped them in."""
    prefixes = [
        key.removesuffix(MARK) for key, own in tensors.items() if key.endswith(MARK) and own.ndim == 2
    ]
    if not prefixes:
        found = f"its keys are {_some(tensors)}" if tensors else "it holds no tensors"
        raise ModelError(
            f"{source} is no Faster R-CNN of torchvision or Detectron2: it lacks {MARK}, and {found}"
        )
    prefix = min(prefixes, key=len)  # the model itself, and not a moving average of it
    if len(prefixes) > 1:
        log.warning("%s holds %d models; the one under %r was taken", source, len(prefixes), prefix[:-1])
    parts = ("backbone.", "rpn.", "proposal_generator.", "roi_heads.", "pixel_")
    own = {
        key.removeprefix(prefix): tensor
        for key, tensor in tensors.items()
        if key.startswith(tuple(prefix + part for part in parts))
    }
    return (Detectron2 if any(key.startswith("proposal_generator.") for key in own) else Torchvision)(own)


def _chosen(candidates: Mapping[str, ModelSpec], source: str, preset: str | None) -> ModelSpec:
    wanted = (preset or "").lower().replace("-", "_")
    fitting = [spec for name, spec in candidates.items() if name.endswith(wanted)]
    if len(fitting) != 1:
        fault = f"is no {preset}" if not fitting else "has a layout that two models share"
        raise SettingError(f"{source} {fault}; give --preset {' or '.join(candidates)}")
    return fitting[0]


def _row_names(layout: Layout, names: Sequence[str] | None, source: str) -> Sequence[str]:
    """A name for each of the checkpoint's classes, of which those that it never learned are `N/A`."""
    count = layout.class_count
    if names is None:
        return [str(layout.first_label + label) for label in range(count)]
    for end, rest in ((0, names[1:]), (-1, names[:-1])) if names else ():
        if _BACKGROUND.fullmatch(names[end]) or (len(rest) == count and names[end].casefold() in _NO_CLASS):
            names = rest
            break
    coco = get_model_weights(_WITHOUT_EPSILON).COCO_V1.meta["categories"][1:]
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
    for name, times in real.most_common(1) or [("N/A", count + 1)]:
        if times > 1:
            raise SettingError(f"the class name {name!r} is given more than once")
    return names


def _some(keys: Iterable[str]) -> str:
    listed = list(dict.fromkeys(keys))
    rest = len(listed) - _KEYS_SHOWN
    return ", ".join(listed[:_KEYS_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
