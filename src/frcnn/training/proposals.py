"""Giving each image the proposals that a head learns from when it has no RPN, as in Fast R-CNN."""

from dataclasses import replace

from frcnn.core.console import track
from frcnn.core.errors import SettingError
from frcnn.core.spec import ModelSpec
from frcnn.data.dataset import Dataset
from frcnn.data.images import read_image
from frcnn.inference.proposers import proposer_of


def with_proposals(dataset: Dataset, spec: ModelSpec) -> Dataset:
    if (proposer := proposer_of(spec)) is None:
        return dataset
    if spec.input.tile:
        raise SettingError("tiles need the RPN's proposals; add --set input.tile=0")
    count = max(spec.two_stage.rpn.post_nms_top_k, spec.two_stage.rpn.post_nms_top_k_train)
    return dataset.holding(
        replace(sample, proposals=proposer(read_image(sample.path), sample.path)[:count].copy())
        for sample in track(dataset.samples, "Proposals")
    )
