"""A dataset's keypoints: whether it has them, and doing without them."""

from dataclasses import replace

from frcnn.data.dataset import Dataset, Sample
from frcnn.data.objects import NO_KEYPOINTS, has_keypoints


def are_any_labelled(dataset: Dataset) -> bool:
    """A file may name keypoints, and label none."""
    return bool(dataset.skeleton and has_keypoints(dataset.ordinary_objects()).any())


def without_keypoints(dataset: Dataset) -> Dataset:
    def bare(sample: Sample) -> Sample:
        objects = sample.objects.copy()
        objects["keypoints"] = NO_KEYPOINTS
        return replace(sample, objects=objects, keypoints=None, skeleton=None)

    return dataset.with_samples(map(bare, dataset.samples))
