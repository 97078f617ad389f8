"""Bringing the specification and the tensors of earlier model formats up to date."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping

from torch import Tensor

from frcnn.config.changes import from_tree, with_changes
from frcnn.config.settings import Tree
from frcnn.config.spec import ModelSpec
from frcnn.config.two_stage_spec import RpnSpec
from frcnn.config.upgrade import upgraded_tree

_RPN = "head.proposal_source."
_BOX_HEAD = "head.box_head."
_PREFIXES = {
    "rpn_backbone.": f"{_RPN}backbone.",
    "rpn_neck.": f"{_RPN}neck.",
    "rpn.": _RPN,
    "head.": _BOX_HEAD,
}
_PIXEL_STATISTICS = {"pixel_mean": "pixel_mean", "pixel_deviation": "pixel_std"}
"""These were tensors, and are now fields of the backbone's specification."""


def migrated_spec(stored: Tree, version: int, tensor_named: Callable[[str], Tensor]) -> ModelSpec:
    if version < 3:
        stored |= {f"backbone.{new}": tensor_named(old).tolist() for old, new in _PIXEL_STATISTICS.items()}
    spec = from_tree(upgraded_tree(stored), ModelSpec)
    if version < 4 and spec.has_rpn and spec.two_stage.rpn.post_nms_top_k < RpnSpec().post_nms_top_k:
        # Fewer proposals than the default were the user's own choice, which stays a cap.
        return with_changes(spec, {"head.rpn.crowd_score": 1})
    return spec


def migrated_tensors(tensors: Mapping[str, Tensor], spec: ModelSpec) -> dict[str, Tensor]:
    return {
        new_name: part
        for name, tensor in tensors.items()
        for new_name, part in migrated_tensor(name, tensor, tensors.keys(), spec)
    }


def migrated_tensor(
    name: str, tensor: Tensor, all_names: Collection[str], spec: ModelSpec
) -> Iterator[tuple[str, Tensor]]:
    """What has become of one tensor: nothing, the same under a new name, or the two halves of a layer."""
    layer, _, kind = name.rpartition(".")
    if name in _PIXEL_STATISTICS or (name.startswith("rpn") and not spec.has_rpn):
        return
    if layer == "rpn.output":
        # Each anchor had its logit, its four deltas, and then any logit of background.
        by_anchor = tensor.unflatten(0, (-1, 6 if spec.two_stage.rpn.softmax_objectness else 5))
        yield f"{_RPN}objectness.{kind}", by_anchor[:, ::5].flatten(0, 1).clone()
        yield f"{_RPN}regressor.{kind}", by_anchor[:, 1:5].flatten(0, 1).clone()
    elif layer == "head.output":
        # The deltas came first, and then the logits.
        box_head = spec.two_stage.box_head
        deltas = 4 * (len(tensor) - box_head.spare_logits) // 5 if box_head.class_specific_boxes else 4
        yield f"{_BOX_HEAD}regressor.{kind}", tensor[:deltas].clone()
        yield f"{_BOX_HEAD}classifier.{kind}", tensor[deltas:].clone()
    else:
        yield _renamed(_unfolded(name, all_names)), tensor


def _renamed(name: str) -> str:
    name = name.replace("rpn.conv.", "rpn.convolutions.0.")
    name = re.sub(r"^rpn\.further\.(\d+)", lambda match: f"rpn.convolutions.{int(match[1]) + 1}", name)
    prefix = next((prefix for prefix in _PREFIXES if name.startswith(prefix)), "")
    return _PREFIXES.get(prefix, "") + name.removeprefix(prefix)


def _unfolded(name: str, all_names: Collection[str]) -> str:
    """A convolution and its frozen norm were `conv` and `norm` inside one module, in the former's place."""
    match = re.fullmatch(
        r"(?P<parent>.*\.)(?P<place>conv)?(?P<number>\d+)\.(?P<part>conv|norm)\.(?P<kind>\w+)", name
    )
    if not match:
        return name
    parent, place, number, part, kind = match.groups("")
    if not all(f"{parent}{place}{number}.{sibling}.weight" in all_names for sibling in ("conv", "norm")):
        return name
    if part == "conv":
        return f"{parent}{place}{number}.{kind}"
    return f"{parent}bn{number}.{kind}" if place else f"{parent}{int(number) + 1}.{kind}"
