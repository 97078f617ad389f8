"""The earlier names of settings. They stay valid for good, in `--set` and in stored files alike."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from frcnn.config.settings import TAG

# The fields of a renamed group keep their names, unless they are listed too.
RENAMED = {
    "input.step": "input.size_divisor",
    "input.padding": "input.pad_size_divisor",
    "backbone.strides_early": "backbone.stride_in_1x1",
    "neck.normalises": "neck.layer_norm",
    "anchors": "head.anchors",
    "anchors.centre": "head.anchors.offset",
    "proposals": "head.proposals",
    "rpn": "head.rpn",
    "rpn.labelling": "head.rpn.matcher",
    "rpn.labelling.least_iou": "head.rpn.matcher.min_negative_iou",
    "rpn.sampling": "head.rpn.objectness_loss",
    "rpn.sampling.positive_share": "head.rpn.objectness_loss.positive_fraction",
    "rpn.candidates": "head.rpn.pre_nms_top_k",
    "rpn.proposals": "head.rpn.post_nms_top_k",
    "rpn.training_candidates": "head.rpn.pre_nms_top_k_train",
    "rpn.training_proposals": "head.rpn.post_nms_top_k_train",
    "rpn.scores_background": "head.rpn.softmax_objectness",
    "rpn.ignores_border_anchors": "head.rpn.ignore_border_anchors",
    "rpn.box_loss.knee": "head.rpn.box_loss.beta",
    "rpn.least_side": "head.rpn.min_size",
    "rpn.least_score": "head.rpn.min_score",
    "rpn.uses_scores": "head.ablation.use_scores",
    "rpn.uses_offsets": "head.ablation.use_deltas",
    "rpn.own": "head.ablation.unshared",
    "pooler": "head.pooler",
    "pooler.bins": "head.pooler.output_size",
    "pooler.samples": "head.pooler.sampling_ratio",
    "pooler.centred": "head.pooler.aligned",
    "head.kind": "head.box_head.kind",
    "head.width": "head.box_head.width",
    "head.reads_backbone": "head.box_head.reads_backbone",
    "head.dropout": "head.box_head.dropout",
    "head.boxes_per_class": "head.box_head.class_specific_boxes",
    "head.spare_logits": "head.box_head.spare_logits",
    "head.box_loss": "head.box_head.box_loss",
    "head.box_loss.knee": "head.box_head.box_loss.beta",
    "head.labelling": "head.roi_sampler.matcher",
    "head.labelling.least_iou": "head.roi_sampler.matcher.min_negative_iou",
    "head.sampling": "head.roi_sampler.sampler",
    "head.sampling.positive_share": "head.roi_sampler.sampler.positive_fraction",
    "head.jittered_copies": "head.roi_sampler.jittered_copies",
    "head.objectness_share": "head.objectness_weight",
    "warm_up": "warmup_fraction",
    "drop_at": "step_decay_at",
    "most_gradient": "max_grad_norm",
    "rare_class_share": "repeat_factor_threshold",
    "held_out_share": "held_out_fraction",
    "cache.time_share": "cache.time_fraction",
}
RENAMED_VALUES = {
    "neck.kind": {"pyramid": "fpn", "split": "simple_pyramid"},
    "head.box_head.kind": {"normed": "mlp_norm", "dense": "mlp"},
}

DEFAULT: Any = type("Default", (), {"__repr__": lambda _: "its default"})()
"""The value of a change that gives a field its default again."""

Change = tuple[str, object]
# Before the head was a tagged union, the group `head` held only these and the renamed ones.
_KEPT_IN_HEAD = ("head.passes", "head.nms_iou", "head.voting_iou")


def current_name(name: str) -> str:
    """Today's name for a dotted name of any age."""
    if name in RENAMED:
        return RENAMED[name]
    group, _, field = name.rpartition(".")
    return f"{current_name(group)}.{field}" if group else name


def current_changes(changes: Mapping[str, object]) -> Iterator[Change]:
    """The same changes in today's names, and in their order."""
    for name, value in changes.items():
        yield from _translated(name, value)


def _translated(name: str, value: object) -> Iterator[Change]:
    new_name = current_name(name)
    if name == "rpn.sampling" and (value is None or isinstance(value, Mapping)):
        # Whether there was a sample used to choose the loss.
        value = {TAG: "quality_focal"} if value is None else {TAG: "sampled_cross_entropy", **value}
    if isinstance(value, str):
        yield new_name, RENAMED_VALUES.get(new_name, {}).get(value, value)
    elif not isinstance(value, Mapping):
        yield new_name, value
    elif name == "head" and TAG not in value:
        yield from _resets(name, lambda _: True)
        yield from ((kept, DEFAULT) for kept in _KEPT_IN_HEAD)
        yield from _fields(name, value)
    else:
        yield from _group(name, new_name, value)


def _group(name: str, new_name: str, value: Mapping[str, object]) -> Iterator[Change]:
    """A whole group takes the place of the old one. Fields that have left it become changes of their own."""

    def has_left(field: str) -> bool:
        return field.rpartition(".")[0] != new_name

    fields = list(_fields(name, value))
    yield new_name, {field.rpartition(".")[2]: given for field, given in fields if not has_left(field)}
    if name != "head":
        yield from _resets(name, has_left)
    yield from ((field, given) for field, given in fields if has_left(field))


def _fields(name: str, value: Mapping[str, object]) -> Iterator[Change]:
    return current_changes({f"{name}.{field}": given for field, given in value.items()})


def _resets(group: str, wanted: Callable[[str], bool]) -> Iterator[Change]:
    for old, new in RENAMED.items():
        if old.rpartition(".")[0] == group and wanted(new):
            yield new, DEFAULT
