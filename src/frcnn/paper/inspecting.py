"""Looking inside a detector: its shapes, its times and its steps."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from frcnn.api.conversion import SAMPLE_PHOTO
from frcnn.api.datasets import as_dataset
from frcnn.api.models import open_network
from frcnn.config.changes import with_changes
from frcnn.config.presets import preset_named
from frcnn.config.spec import ModelSpec
from frcnn.data.dataset import is_ordinary
from frcnn.data.images import read_image, resized_pixels
from frcnn.evaluation.results import NameResolver
from frcnn.inference.detector import Detector
from frcnn.paper.specs import paper_head
from frcnn.paper.steps import draw_steps
from frcnn.structures.boxes import Size, rescale
from frcnn.utils.console import note
from frcnn.utils.errors import SettingError
from frcnn.utils.files import PathLike

VOC_CLASSES = 20
_USUAL_IMAGE = Size(1000, 600)  # the paper's example
_MAX_SIDE = 10_000

Changes = dict[str, object]


def _design(
    preset: str | None, backbone: str | None, model: PathLike | None, classes: int, changes: Changes
) -> tuple[ModelSpec, tuple[str, ...]]:
    if model and (preset or backbone):
        raise SettingError(f"give {'--preset' if preset else '--backbone'} or --model, not both")
    numbered = tuple(map(str, range(classes)))
    if backbone:
        from frcnn.model.backbones.choosing import preset_around

        return with_changes(preset_around(backbone, preset), changes).model, numbered
    if preset:
        return with_changes(preset_named(preset), changes).model, numbered
    from frcnn.weights.model_file import read_header
    from frcnn.weights.sources import model_path

    header = read_header(model_path(model))
    return with_changes(header.spec, changes), header.classes


def _input_size(spec: ModelSpec, size: Size | None) -> Size:
    if size is None:
        return spec.input.size_for(_USUAL_IMAGE)
    if not 1 <= min(size) <= max(size) <= _MAX_SIDE:
        raise SettingError(f"an input's sides must measure from 1 to {_MAX_SIDE:,} pixels")
    if spec.input.square and size != (square := spec.input.size_for(size)):
        raise SettingError(
            f"this network takes a square of {square.width} pixels; for another, --set input.long_side=N"
        )
    if spec.neck.kind == "simple_pyramid" and any(side % spec.input.size_divisor for side in size):
        step = spec.input.size_divisor
        size = Size(*(max(round(side / step), 1) * step for side in size))
        note(f"This network's sides are multiples of {step}, so the input is {size.height}x{size.width}.")
    return size


def describe_model(
    preset: str | None,
    backbone: str | None,
    model: PathLike | None,
    size: Size | None,
    classes: int,
    changes: Changes,
) -> dict[str, Any]:
    spec, names = _design(preset, backbone, model, classes, changes)
    from frcnn.paper.anatomy import describe

    return describe(spec, names, _input_size(spec, size))


def time_model(
    preset: str | None,
    backbone: str | None,
    model: PathLike | None,
    size: Size | None,
    changes: Changes,
    repeats: int,
    device: str,
    precision: str,
) -> dict[str, Any]:
    """Time each step on a photo. A preset has random weights, which change only how long NMS takes."""
    spec, names = _design(preset, backbone, model, VOC_CLASSES, changes)
    if spec.head.needs_proposals and paper_head(spec).proposals.method == "file":
        raise SettingError(
            "proposals from a file cannot be timed; --set head.proposals.method=selective-search"
        )
    from frcnn.model.network import Network
    from frcnn.model.runtime import Runtime
    from frcnn.model.torch_backend import TorchBackend
    from frcnn.paper.anatomy import time_photo

    runtime = Runtime.choose(device, precision)
    size = _input_size(spec, size)
    network = Network(spec, names) if preset or backbone else open_network(model, None, changes)
    times = time_photo(TorchBackend(network, runtime), read_image(SAMPLE_PHOTO), size, repeats)
    return {"input": [size.height, size.width], "runtime": str(runtime), "milliseconds": times}


def picture_steps(
    path: PathLike,
    model: PathLike | None,
    truth: PathLike | None,
    changes: Changes,
    device: str,
    precision: str,
) -> Image.Image:
    """Draw the inner steps. Anchors are labelled by a dataset's boxes, or else by the model's detections."""
    image = read_image(path)
    labels = None
    if truth is not None:
        dataset = as_dataset(truth)
        labels = dataset.samples[
            NameResolver(dataset).image_at(str(Path(path).absolute()), str(truth))
        ].objects
    from frcnn.model.runtime import Runtime
    from frcnn.model.torch_backend import TorchBackend
    from frcnn.paper.anatomy import trace_steps

    network = open_network(model, None, changes)
    if not network.spec.has_rpn:
        raise SettingError("these are the steps of an RPN, and this model has none")
    backend = TorchBackend(network, Runtime.choose(device, precision))
    original = Size(*image.size)
    found = Detector(backend, tile=0).detect(image)
    size = network.spec.input.size_for(original)
    boxes = rescale(found.boxes if labels is None else labels["box"], original, size)
    ignored = np.zeros(len(boxes), bool) if labels is None else ~is_ordinary(labels)
    steps = trace_steps(backend, resized_pixels(image, size), boxes[~ignored], boxes[ignored])
    return draw_steps(image, steps, found, "the final boxes" if labels is None else "the true boxes")
