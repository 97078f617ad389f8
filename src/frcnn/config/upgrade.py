"""Bringing the settings in files of earlier releases up to date, as those files are read."""

from collections.abc import Mapping
from typing import Any

from frcnn.config.settings import TAG, Tree, leaves

# The fields of a renamed group keep their names, unless they are listed too.
_RENAMED = {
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
_RENAMED_VALUES = {
    "neck.kind": {"pyramid": "fpn", "split": "simple_pyramid"},
    "head.box_head.kind": {"normed": "mlp_norm", "dense": "mlp"},
}

NOW_CONSTANTS = ("head.assigner", "distillation.feature_weight", "distillation.time_fraction")


def current_name(name: str) -> str:
    """Today's name for a dotted name of any age."""
    if name in _RENAMED:
        return _RENAMED[name]
    group, _, field = name.rpartition(".")
    return f"{current_name(group)}.{field}" if group else name


def upgraded_changes(changes: Mapping[str, Any]) -> Tree:
    """Each single value that the changes set, by today's dotted name."""
    upgraded: Tree = {}
    for old_name, value in leaves(changes).items():
        name = current_name(old_name)
        if old_name == "rpn.sampling":  # whether there was a sample used to choose the loss
            upgraded[f"{name}.{TAG}"] = "quality_focal" if value is None else "sampled_cross_entropy"
        elif not name.startswith(NOW_CONSTANTS):
            upgraded[name] = _RENAMED_VALUES.get(name, {}).get(str(value), value)
    if changes.get("rpn.sampling") or changes.get("rpn", {}).get("sampling"):
        upgraded[f"head.rpn.objectness_loss.{TAG}"] = "sampled_cross_entropy"
    return upgraded


def upgraded_tree(stored: Tree) -> Tree:
    """A whole specification or recipe, as it is stored today."""
    tree: Tree = {}
    for name, value in upgraded_changes(stored).items():
        *groups, field = name.split(".")
        group = tree
        for key in groups:
            group = group.setdefault(key, {})
        group[field] = value
    if isinstance(tree.get("head"), dict):
        tree["head"].setdefault(TAG, "two_stage")  # at first, that was the only kind
    return tree
