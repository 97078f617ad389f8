"""Bringing other libraries' models in, and sending ours out."""

import statistics
import timeit
from collections.abc import Mapping, Sequence
from importlib.resources import files
from os import PathLike as OsPath
from pathlib import Path
from textwrap import shorten

from PIL import Image

from frcnn.api.datasets import as_dataset
from frcnn.api.evaluation import chosen_split, compare
from frcnn.api.models import as_detector, load, open_network
from frcnn.api.origins import stored_model
from frcnn.config.presets import with_branches
from frcnn.config.spec import MAX_SIDE, MIN_SIDE
from frcnn.data.class_names import read_class_names
from frcnn.data.cleaning import check_images
from frcnn.data.dataset import Dataset
from frcnn.data.images import read_image
from frcnn.data.outlines import are_mostly_outlined
from frcnn.data.problems import Fault, summarise
from frcnn.evaluation.results import NameResolver
from frcnn.inference.detector import Detector, batch_size_of
from frcnn.structures.boxes import Size
from frcnn.utils.arguments import explains_arguments
from frcnn.utils.console import count_of_classes, log, note, shortened
from frcnn.utils.errors import DatasetError, ModelError, SettingError, needing_extra
from frcnn.utils.files import PathLike, replacing
from frcnn.utils.outputs import guard_outputs, model_file_named

SAMPLE_PHOTO = Path(str(files("frcnn") / "sample.jpg"))
_CALIBRATION_PHOTOS = 64
_MAX_BATCH = 32  # the last steps are written out for each image


@explains_arguments
def import_model(
    checkpoint: PathLike,
    out: PathLike,
    *,
    preset: str | None = None,
    classes: Sequence[str] | PathLike | None = None,
    pixel_mean: Sequence[float] | None = None,
    pixel_std: Sequence[float] | None = None,
    channel_order: str | None = None,
    settings: Mapping[str, object] | None = None,
) -> None:
    """Write a torchvision or Detectron2 checkpoint as our model file. None of its code is run.

    `classes` is a list of names, or a file of them; without it the classes have that library's numbers.
    `preset` and `settings` say what the checkpoint cannot show, such as the input size. So do
    `pixel_mean`, `pixel_std` and `channel_order`, which are given as that library's configuration has them.
    """
    path = model_file_named(out, ".safetensors")
    guard_outputs([path], [Path(checkpoint)], may_replace=lambda _: False)
    names = read_class_names(Path(classes)) if isinstance(classes, str | OsPath) else classes
    from frcnn.weights.importing.convert import import_checkpoint
    from frcnn.weights.importing.layouts import PixelFormat
    from frcnn.weights.model_file import save_model

    given = PixelFormat(pixel_mean, pixel_std, channel_order)
    network, pixels = import_checkpoint(Path(checkpoint), preset, names, settings or {}, given)
    save_model(network, path)
    spec = network.spec
    shown = shorten(", ".join(network.classes), 200, placeholder=" ...")
    kind = "an SSD" if spec.head.type_name == "ssd" else "a detector"
    of_classes = count_of_classes(len(network.classes))
    note(f"Imported {kind} on {spec.backbone.architecture}, of {of_classes}: {shown}")
    if pixel_mean is None or pixel_std is None:
        note(f"It takes {pixels}. For others, give --pixel-mean, --pixel-std and --channel-order.")
    if not settings:
        shortest = "" if spec.input.square else f"{spec.input.short_side} to "
        note(
            f"It has its library's default anchors and input, of {shortest}{spec.input.long_side} pixels. "
            "If it was built with others, give them with --set."
        )


@explains_arguments
def export_model(
    model: Detector | PathLike | None,
    out: PathLike,
    *,
    size: int | None = None,
    settings: Mapping[str, object] | None = None,
    int8: bool = False,
    masks: bool | None = None,
    data: Dataset | PathLike | None = None,
    fixed: Sequence[int] | None = None,
) -> None:
    """Write a model, or the built-in one, as an ONNX file that takes an image of any size.

    The file is kept only if it gives the model's own detections on some trial images. `size`, `settings`
    and `masks` are as in `load`. Given labelled `data`, it also says how much AP the file has lost, and
    `int8` then calibrates the convolutions on its photos. With `fixed`, which is a number of images, a
    height and a width, the file takes a batch of just that shape, and its outputs have fixed shapes too.
    """
    path = model_file_named(out, ".onnx")
    model, given = stored_model(model, size=size, settings=settings, masks=masks)
    size, settings, masks = given.values()
    guard_outputs([path], [Path(model)] if model else [])
    if fixed is not None:
        _check_shape(fixed, size)
    truth = None if data is None else as_dataset(data)
    with needing_extra("export"):
        from frcnn.inference.onnx_backend import FixedShape
        from frcnn.weights.onnx.export import write_onnx
        from frcnn.weights.onnx.int8 import calibration_inputs, quantise
    from frcnn.inference.agreement import FLOAT32, INT8, TRIAL_SIZES, agreement, masks_agree
    from frcnn.model.network import HEADS
    from frcnn.model.runtime import Runtime
    from frcnn.weights.sources import BUILT_IN

    shape = None if fixed is None else FixedShape(*fixed)
    changes = {**(settings or {}), **with_branches(masks)}
    if shape:  # so that the model too takes a trial image as it is
        changes |= {"input.long_side": max(shape[1:]), "input.short_side": 0, "input.size_divisor": 1}
    network = open_network(model, size, changes)
    if shape and type(network.spec.head) not in HEADS:
        raise SettingError("the paper's other designs cannot be exported with --fixed")
    photos = [] if truth is None else _drawn_photos(truth)
    spec = network.spec.input
    photo = read_image(photos[0] if photos else SAMPLE_PHOTO, pixel_range=spec.pixel_range)
    # A calibrated file holds only the ranges that its kind of input gives, so it is tried on one of those.
    trial = Image.fromarray(next(calibration_inputs(photos, spec))) if photos else photo
    sizes = [Size(shape.width, shape.height)] if shape else TRIAL_SIZES
    with replacing(path) as draft:
        note("Converting the model to ONNX.")
        write_onnx(network, draft, shape)
        if int8:
            note("Quantising it to 8 bits.")
            quantise(draft, photos, spec, shape)
        note("Comparing the file with the model.")
        original = as_detector(network, Runtime.choose("cpu", "float32"), tile=0)
        exported = load(draft, tile=0, device="cpu")
        tolerance = INT8 if int8 else FLOAT32
        agreeing, compared, suffices = agreement(original, exported, trial, tolerance, sizes)
        if not suffices:
            raise ModelError(
                f"{path} was not written: it gave only {agreeing} of the model's {compared} stable "
                f"detections on the trial images{'; try without --int8' if int8 else ''}"
            )
        if original.gives_masks and not masks_agree(original, exported, trial.resize(sizes[0]), tolerance):
            raise ModelError(f"{path} was not written: its masks differ from the model's; try --no-masks")
        note(
            f"Checked on trial images: the file gives {'nearly ' if int8 else ''}the model's own detections."
        )
        if spec.tile:  # the trial went without tiles, but the time and the score do not
            exported = load(draft, device="cpu")
        _report_time(exported, photo, spec.tile)
        if truth is not None:
            note(f"Scoring both on {truth.path}.")
            original = load(
                model, size=size, settings=settings, masks=masks, device="cpu", precision="float32"
            )
            _report_lost_ap(truth, {str(model or BUILT_IN): original, str(path): exported})


def _check_shape(fixed: Sequence[int], size: int | None) -> None:
    if size is not None:
        raise SettingError("--fixed sets the input's size, so leave out --size")
    if not (
        len(fixed) == 3
        and 1 <= fixed[0] <= _MAX_BATCH
        and all(MIN_SIDE <= side <= MAX_SIDE for side in fixed[1:])
    ):
        raise SettingError(
            f"--fixed takes from 1 to {_MAX_BATCH} images, and then a height and a width of {MIN_SIDE} to "
            f"{MAX_SIDE:,} pixels, such as 1x480x640"
        )


def _drawn_photos(dataset: Dataset) -> list[Path]:
    """Training photos where there are any, so that the file has not seen those that score it."""
    training = [sample for sample in dataset.samples if not sample.splits & {"val", "test"}]
    drawn = dataset.with_samples(training or dataset.samples).shuffled(0)
    readable, problems = check_images(drawn.with_samples(drawn.samples[:_CALIBRATION_PHOTOS]))
    summarise(problem for problem in problems if problem.fault is Fault.IMAGE)
    if not len(readable):
        raise DatasetError(f"none of the images of {dataset.path} that were drawn can be read")
    return [sample.path for sample in readable.samples]


def _report_time(exported: Detector, photo: Image.Image, tile: int) -> None:
    batch = [photo] * batch_size_of(exported)
    seconds = statistics.median(timeit.repeat(lambda: list(exported.detect_many(batch)), number=1, repeat=3))
    seconds /= len(batch)
    note(
        f"On this CPU it takes {1000 * seconds:.0f} ms for a photo of {photo.width} by {photo.height} pixels"
        + f", in batches of {len(batch)}" * (len(batch) > 1)
        + f", in tiles of {tile}" * bool(tile)
        + f". Its default threshold is {exported.threshold:g}."
    )


def _report_lost_ap(truth: Dataset, model_and_file: Mapping[str, Detector]) -> None:
    model = next(iter(model_and_file.values()))
    if (NameResolver(truth).labels(model.classes) < 0).all():  # its photos serve for calibration all the same
        log.warning(
            "the file is not scored, since the model's classes (%s) and those of %s (%s) have no name in "
            "common; `frcnn evaluate` can rename them with --class-map",
            shortened(model.classes),
            truth.path,
            shortened(truth.classes),
        )
        return
    scored = chosen_split(truth, None)
    iou_types = {"box": "bbox"}
    if model.gives_masks and are_mostly_outlined(scored):
        iou_types["mask"] = "segm"
    for kind, iou_type in iou_types.items():
        both = compare(scored, model_and_file, iou_type=iou_type).scores.values()
        before, after = (round(scores.summary["AP"], 3) for scores in both)
        note(
            f"The float32 model has a {kind} AP of {before:.3f} and the file of {after:.3f}, "
            f"or {after - before:+.3f}."
        )
