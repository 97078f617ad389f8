"""Loading and training a detector."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from frcnn.api.datasets import Data
from frcnn.api.distributed import join_process_group
from frcnn.api.origins import stored_model, with_file
from frcnn.api.training_data import training_dataset
from frcnn.api.words import as_words, changes_for_words
from frcnn.config.presets import with_branches
from frcnn.config.settings import from_paper
from frcnn.config.spec import MAX_SIDE, MIN_SIDE, MIN_TILE
from frcnn.data.pairs import MapStyleDataset
from frcnn.inference.detector import Detector, Origin, without_masks
from frcnn.training.budget import Budget
from frcnn.utils.arguments import checks_arguments, explains_arguments
from frcnn.utils.console import log, note
from frcnn.utils.errors import ModelError, SettingError, needing_extra
from frcnn.utils.files import PathLike

if TYPE_CHECKING:
    from frcnn.model.network import Network
    from frcnn.model.runtime import Runtime
    from frcnn.training.trainer import Hook


@explains_arguments
def load(
    path: Detector | PathLike | None = None,
    *,
    words: str | Sequence[str] | None = None,
    tile: int | None = None,
    size: int | None = None,
    settings: Mapping[str, object] | None = None,
    device: str = "auto",
    precision: str = "auto",
    masks: bool | None = None,
    agnostic_nms: bool = False,
) -> Detector:
    """Load a model: the built-in one, a `.safetensors` or `.onnx` file, a run's folder, or a released name.

    Given `words`, those are the classes, and `path` may name another of transformers' zero-shot detectors.
    `tile` cuts large images into tiles of that many pixels, and 0 takes them whole. `size` is the long side
    of the network's input, which trades accuracy for speed. Without those the model does as it did in
    training. `settings` changes fields of the model that need no training, by their dotted names.
    A model that learned masks gives them unless `masks` is False, and the built-in one if it is True.
    With `agnostic_nms`, of boxes that overlap only the best is kept, whatever their classes.
    """
    path, given = stored_model(
        path,
        words=words,
        tile=tile,
        size=size,
        settings=settings,
        masks=masks,
        agnostic_nms=agnostic_nms or None,
    )
    words, tile, size, settings, masks, _ = given.values()
    agnostic_nms = bool(given["agnostic_nms"])
    changes = {**(settings or {}), **with_branches(masks)}
    if tile and tile < MIN_TILE:
        raise SettingError(f"a tile must measure {MIN_TILE} pixels or more, or 0 for none, not {tile}")
    options = [f"--{name} {value}" for name, value in (("size", size), ("tile", tile)) if value is not None]
    options += [f"--set {key}={value}" for key, value in (settings or {}).items()]
    options += [] if precision == "auto" else [f"--precision {precision}"]
    options += ["--agnostic-nms"] if agnostic_nms else []
    origin = Origin("builtin" if path is None else str(path), tuple(options), arguments=given)
    if words is not None:
        if size or settings or masks:
            raise SettingError("a detector of words has its own size and settings, and gives no masks")
        from frcnn.model.runtime import Runtime
        from frcnn.weights.zero_shot import DEFAULT_MODEL, load_word_backend

        words = as_words(words)
        runtime = replace(Runtime.choose(device, precision), int8=False)  # in which OWL-ViT loses 0.01 of AP
        origin = replace(
            origin, name=str(path or DEFAULT_MODEL), options=(f"--words {','.join(words)}", *options)
        )
        word_backend = load_word_backend(path, words, runtime)
        note(f"Running {origin.name} on {runtime}.")
        return Detector(word_backend, tile, origin=origin, agnostic_nms=agnostic_nms)
    if path is not None and Path(path).suffix.lower() == ".onnx":
        if size or settings or precision not in ("auto", "float32"):
            raise SettingError(f"the size, settings and precision of {path} were fixed when it was exported")
        with needing_extra("an ONNX model"):
            from frcnn.inference.onnx_backend import open_onnx

        backend = open_onnx(Path(path), device)
        if device == "auto":
            note(f"Running on {backend.device} in ONNX Runtime.")
        if masks and not backend.gives_masks:
            raise ModelError(f"{path} gives no masks; export it again, with --masks")
        detector = Detector(backend, tile, origin=with_file(origin, Path(path)), agnostic_nms=agnostic_nms)
        return without_masks(detector) if masks is False else detector
    from frcnn.model.runtime import Runtime
    from frcnn.weights.sources import model_path

    runtime = Runtime.choose(device, precision)
    network = open_network(path, size, changes)
    detector = as_detector(network, runtime, tile, with_file(origin, model_path(path)), agnostic_nms)
    if "auto" in (device, precision):
        note(f"Running on {runtime.for_model(network.spec)}.")
    return detector


def open_network(
    source: PathLike | None, size: int | None = None, settings: Mapping[str, object] | None = None
) -> "Network":
    from frcnn.model.effects import check_for_detection
    from frcnn.weights.model_file import load_model, read_header
    from frcnn.weights.sources import UNFINISHED_MARK, model_path

    path = model_path(source)
    changes = dict(settings or {})
    if size is not None:
        if not MIN_SIDE <= size <= MAX_SIDE:
            raise SettingError(f"the size must be from {MIN_SIDE} to {MAX_SIDE:,} pixels, not {size}")
        changes = {"input": read_header(path).spec.input.with_side(size), **changes}
    network = load_model(path, changes)
    run = path if path.is_dir() else path.parent
    if (run / UNFINISHED_MARK).exists():
        log.warning("the run in %s is unfinished, so this is only its best model so far", run)
    check_for_detection(network.spec, settings or {})
    return network


def as_detector(
    network: "Network",
    runtime: "Runtime",
    tile: int | None = None,
    origin: Origin | None = None,
    agnostic_nms: bool = False,
) -> Detector:
    from frcnn.model.network import HEADS
    from frcnn.model.torch_backend import TorchBackend

    is_everyday = type(network.spec.head) in HEADS
    proposer = None if is_everyday else from_paper("proposers:proposer_of")(network.spec)
    return Detector(TorchBackend(network, runtime), tile, proposer, origin, agnostic_nms)


@checks_arguments
def train(
    data: Data | MapStyleDataset,
    out: PathLike,
    *,
    words: str | Sequence[str] | None = None,
    classes: Sequence[str] | None = None,
    class_map: Mapping[str, str] | PathLike | None = None,
    transform: Callable[[Any, Any], tuple[Any, Any]] | None = None,
    preset: str | None = None,
    backbone: str | None = None,
    weights: Detector | PathLike | None = None,
    keep_classes: bool = False,
    masks: bool | None = None,
    rotated: bool | None = None,
    keypoints: bool | None = None,
    teacher: Detector | PathLike | None = None,
    unlabelled: PathLike | None = None,
    train_split: str | None = None,
    val_split: str | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    seed: int = 0,
    resume: bool = False,
    settings: Mapping[str, object] | None = None,
    format: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    on_epoch: Callable[[dict[str, float]], object] | None = None,
    log: str | None = None,
) -> Detector:
    """Train a detector into the folder `out`, and return it with its best weights.

    `data` is a dataset or its path, a list of those, or a map-style dataset of (image, target) pairs, whose
    labels `classes` names. Of other data, `class_map` renames classes, and only `classes` are kept.
    `words` are classes that a zero-shot `teacher` looks for in the photos and videos that have no labels.
    `transform` takes an image and its target, as in torchvision's v2, and replaces the augmentation.

    The whole call takes `minutes`, or ten if neither they nor `epochs` are given. `backbone` is a timm name.
    Without that or a `preset`, a run that has time to spare takes a stronger backbone than the default's.
    `weights` is a model to start from, whose design is kept unless a `preset` or a `backbone` is named.
    With `keep_classes`, that model's classes stay and the data's are added to them.
    `masks` says whether to learn masks too, which by default it does if most objects have outlines.
    `rotated` says the same of rotated boxes, which it learns if the boxes are turned, or from outlines.
    `keypoints` says it of those, which it learns if the labels have them.
    `teacher` is a model that labels the photos and videos in `unlabelled`, to be learned from too.
    `val_split="none"` trains on all but the test split and keeps the last weights. `settings` changes fields
    of the model or the recipe by their dotted names. `resume` goes on from what an interrupted call saved.

    `on_epoch` is called with each line of `metrics.jsonl`, as a dict, and ends the run by returning True.
    `log="tensorboard"` also writes those figures as event files.
    """
    budget = Budget.of(epochs, minutes)
    if log is not None and str(log).lower() != "tensorboard":
        raise SettingError(
            f"the log must be tensorboard, not {log!r}; for other tools, use on_epoch in Python"
        )
    group = join_process_group(device)
    weights, _ = stored_model(weights)
    teacher, given = stored_model(teacher, words=words)
    words = None if given["words"] is None else as_words(given["words"])
    with TemporaryDirectory(prefix="frcnn-") as scratch:
        dataset = training_dataset(
            data,
            Path(out),
            Path(scratch),
            format=format,
            classes=classes,
            class_map=class_map,
            words=words,
            unlabelled=unlabelled,
        )
        from frcnn.model.runtime import Runtime
        from frcnn.training.hooks import OnEpoch, WriteTensorBoard
        from frcnn.training.plan.options import TrainOptions
        from frcnn.training.run import run_training

        options = TrainOptions(
            preset=preset or None,
            changes={**(settings or {}), **with_branches(masks, rotated, keypoints)},
            train_split=train_split,
            val_split=val_split,
            seed=seed,
            weights=None if weights is None else str(weights),
            keep_classes=keep_classes or None,
            backbone=backbone,
            teacher=None if teacher is None else str(teacher),
            unlabelled=None if unlabelled is None or words else str(unlabelled),
            words=words,
            epochs=epochs,
            minutes=minutes,
            transform=transform,
        )
        if words:
            options = replace(
                options, implied=changes_for_words(dataset, is_default_design=options.is_default)
            )
        hooks: list[Hook] = [WriteTensorBoard(Path(out) / "tensorboard")] if log else []
        hooks += [] if on_epoch is None else [OnEpoch(on_epoch)]
        runtime = Runtime.choose(device, precision, group)
        network = run_training(dataset, Path(out), options, budget, runtime, resume, hooks)
    return as_detector(network, runtime, origin=with_file(Origin(str(out)), Path(out)))
