"""Training and scoring the rows of the tables. All that is finished is kept, so a study can be resumed."""

import hashlib
import json
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from frcnn.config.changes import Changes, plain_changes, with_changes
from frcnn.config.presets import MASKS, Preset, preset_named, without_edge_head
from frcnn.config.settings import leaves
from frcnn.config.upgrade import current_name, upgraded_changes
from frcnn.data.cleaning import check_images
from frcnn.data.dataset import Dataset
from frcnn.data.files import read_json
from frcnn.data.images import read_image, resized_pixels
from frcnn.data.outlines import without_outlines
from frcnn.evaluation.inputs import evaluation_input
from frcnn.evaluation.protocols import VOC2007
from frcnn.evaluation.results import NameResolver, collect
from frcnn.evaluation.scores import score
from frcnn.model.network import Network
from frcnn.model.runtime import Runtime
from frcnn.model.torch_backend import TorchBackend, two_stage_head
from frcnn.paper.anatomy import time_photo, time_steps
from frcnn.paper.presets import proposing
from frcnn.paper.proposers import (
    EDGE_BOXES,
    SELECTIVE_SEARCH,
    ProposalFile,
    classical_proposer,
    proposal_line,
    ranked,
)
from frcnn.paper.proposing import COUNTS, recall_curves
from frcnn.paper.specs import paper_head
from frcnn.paper.tables.rows import BASE, RIVAL, Row, Training
from frcnn.paper.training.schemes import phase_count
from frcnn.structures.boxes import Floats, Size, rescale
from frcnn.training.budget import Budget, seconds_for
from frcnn.training.data.cache import FeatureCache
from frcnn.training.data.cached_views import CachedViews
from frcnn.training.data.loading import Loader
from frcnn.training.data.views import ViewKey, Views
from frcnn.training.data.warming import CacheWarmer
from frcnn.training.plan.options import TrainOptions
from frcnn.training.plan.splits import NO_VALIDATION
from frcnn.training.run import run_training
from frcnn.training.run_folder import fingerprints
from frcnn.training.validation import predict
from frcnn.utils.console import note, track
from frcnn.utils.errors import DatasetError, TrainingError
from frcnn.utils.files import replacing, write_text
from frcnn.weights.hub import sha256_of
from frcnn.weights.model_file import MODEL_NAME, load_model, read_header

FORMAT_VERSION = 3
RESULTS_NAME = "study.json"
_REPEATS = 5


def train_and_test(dataset: Dataset, images: int | None, test_images: int | None) -> tuple[Dataset, Dataset]:
    """So many readable images from outside the test split, and so many from it."""

    def some(part: Dataset, count: int | None) -> Dataset:
        readable, _ = check_images(part.shuffled(0)[:count])
        if not len(readable):
            raise DatasetError(f"{dataset.path} needs readable images both in its test split and outside it")
        return readable

    test = some(dataset.split("test"), test_images)
    train = (replace(s, splits=frozenset(["train"])) for s in dataset.samples if "test" not in s.splits)
    return some(dataset.with_samples(train), images), test


@dataclass(frozen=True)
class Study:
    train: Dataset
    test: Dataset
    out: Path
    preset_name: str
    changes: Changes
    epochs: int
    """That the RPN and the head each learn for, at a time."""
    runtime: Runtime
    edge_model: Path | None
    rival: Path | None

    def __post_init__(self) -> None:
        # A mistyped path should not wait for hours of training to be noticed.
        if self.edge_model:
            classical_proposer(EDGE_BOXES, self.edge_model)
        if self.rival:
            read_header(self.rival)

    @cached_property
    def preset(self) -> Preset:
        return with_changes(preset_named(self.preset_name), self._implied_changes | self._shared_changes)

    def can_measure(self, row: Row) -> bool:
        if row.proposer is RIVAL:
            return self.rival is not None
        return row.detector.proposals != EDGE_BOXES or self.edge_model is not None

    def mean_ap(self, row: Row) -> float:
        """By VOC 2007's protocol, in percent."""

        def measure() -> float:
            changes = {}
            proposals = []
            if row.proposer:
                proposals = self._proposals(row.proposer, row.changes)
                changes = {"head.rpn.post_nms_top_k": row.changes["head.rpn.post_nms_top_k"]}
            elif row.detector.proposals:
                proposals = self._read(row.detector.proposals)
            network = self._network(row.detector, changes)
            found, _ = predict(self._loader(network, proposals), range(len(self.test)))
            inputs = evaluation_input(self.test, collect(NameResolver(self.test), found.values()))
            return 100 * score(inputs, VOC2007).summary["mAP"]

        tested = f" with {row.proposer.name} {dict(row.changes)}" if row.proposer else ""
        if row.proposer is RIVAL and self.rival:
            tested += f" {sha256_of(self.rival / MODEL_NAME if self.rival.is_dir() else self.rival)[:8]}"
        return self._remembered(self._name(row.detector) + tested, measure)

    def recalls(self, method: str) -> dict[int, list[float]]:
        """The recall of `rpn` or of a classical method."""

        def measure() -> dict[int, list[float]]:
            found = self._proposals(BASE, proposing(max(COUNTS))) if method == "rpn" else self._read(method)
            return recall_curves(self.test, found)

        curves = self._remembered(f"recall of {method}", measure)
        return {int(count): curve for count, curve in curves.items()}

    def times(self) -> dict[str, list[float]]:
        """Table V, on the first test image."""

        def measure() -> dict[str, list[float]]:
            image = read_image(self.test.samples[0].path)
            searching = {"head.proposals.method": SELECTIVE_SEARCH, **proposing(max(COUNTS))}
            return {
                name: list(time_photo(self._network(BASE, changes), self.runtime, image, _REPEATS).values())
                for name, changes in (("Selective Search", searching), ("RPN", {}))
            }

        return self._remembered("times", measure)

    def milliseconds(self, training: Training) -> float:
        """A detector's median time on the first test images, from the resized pixels and any proposals on."""

        def measure() -> float:
            backend = TorchBackend(self._network(training), self.runtime)
            times = []
            outside = self._read(training.proposals) if training.proposals else None
            for index, sample in enumerate(self.test.samples[:_REPEATS]):
                image = read_image(sample.path)
                size = backend.input.size_for(original := Size(*image.size))
                proposals = [rescale(outside[index], original, size)] if outside else []
                times.append(time_steps(backend, resized_pixels(image, size), 1, proposals)["total"])
            return statistics.median(times)

        return self._remembered(f"time of {self._name(training)}", measure)

    def searching_milliseconds(self) -> float:
        """The same for Selective Search."""

        def measure() -> float:
            search = classical_proposer(SELECTIVE_SEARCH)
            images = (read_image(sample.path) for sample in self.test.samples[:_REPEATS])
            return 1000 * statistics.median(seconds_for(search, image, None) for image in images)

        return self._remembered(f"time of {SELECTIVE_SEARCH}", measure)

    @property
    def _implied_changes(self) -> dict[str, object]:
        # An edge head would make up for poor proposals, whose effect is what the tables measure.
        return without_edge_head(preset_named(self.preset_name)) | {MASKS: False}

    @property
    def _shared_changes(self) -> dict[str, object]:
        # Fitting would undo a row's anchors, and all rows share one cache of features.
        return {"fits_data": False, "cache.folder": str(self.out / "features"), **self.changes}

    @cached_property
    def _digest(self) -> str:
        return hashlib.sha256(repr([fingerprints(self.train), fingerprints(self.test)]).encode()).hexdigest()

    def _name(self, training: Training) -> str:
        """A row that changes nothing is the base, and is not trained again."""
        same = with_changes(self.preset, training.changes) == self.preset
        return BASE.name if same and not training.proposals and not training.seed else training.name

    def _network(self, training: Training, changes: Changes | None = None) -> Network:
        if training is RIVAL:
            assert self.rival
            path = self.rival
        else:
            path = self.out / "runs" / self._name(training)
            trained = self._shared_changes | ({} if path.name == BASE.name else dict(training.changes))
            if training.proposals:
                trained["head.proposals.method"] = "file"
                trained["head.proposals.path"] = str(self._file(training.proposals))
            preset = with_changes(self.preset, trained)
            epochs = self.epochs * training.epoch_factor * phase_count(preset.model, preset.recipe)
            options = TrainOptions(
                self.preset_name,
                trained,
                val_split=NO_VALIDATION,
                seed=training.seed,
                epochs=epochs,
                implied=self._implied_changes,
                checks_changes=False,
            )
            run_training(self.train, path, options, Budget(epochs), self.runtime, resume=True)
        return load_model(path, changes).to(self.runtime.device)

    def _loader(self, network: Network, proposals: Sequence[Floats] = ()) -> Loader:
        """The test images, with any proposals that stand in for the network's own."""
        recipe = self.preset.recipe
        samples = dict(enumerate(without_outlines(self.test).samples))
        samples |= {image: replace(samples[image], proposals=boxes) for image, boxes in enumerate(proposals)}
        views = Views(samples, network.classes, network.spec.input, recipe.augmentation)
        of_pixels = Loader(views, network, self.runtime)
        has_two_backbones = network.spec.has_rpn and paper_head(network.spec).ablation.unshared == "backbone"
        if recipe.trained_stages or has_two_backbones:
            return of_pixels
        cache = FeatureCache(recipe.cache, Path(recipe.cache.folder))
        cached = CachedViews(views, cache, network, self.runtime)
        CacheWarmer(cached, of_pixels).cache(range(len(samples)), 0, Budget(), "Test features")
        return Loader(cached, network, self.runtime)

    def _proposals(self, training: Training, changes: Changes) -> list[Floats]:
        """What a detector's RPN proposes for each test image, in the image's own pixels."""
        network = self._network(training, changes)
        samples = self.test.samples
        proposals = []
        batches = self._loader(network).batches([[ViewKey(image)] for image in range(len(samples))])
        for sample, batch in zip(track(samples, "Proposing"), batches, strict=True):
            with torch.no_grad(), self.runtime.autocast():
                (proposed,) = two_stage_head(network).proposal_source(network.feature_maps(batch))
            assert sample.size is not None
            proposals.append(rescale(proposed.boxes.cpu().numpy(), batch.sizes[0], sample.size))
        return proposals

    def _file(self, method: str) -> Path:
        """The file of a classical method's proposals for all the images."""
        if not (path := self.out / f"{method}.jsonl").exists():
            proposer = classical_proposer(method, self.edge_model)
            paths = dict.fromkeys(sample.path.absolute() for sample in self.train.samples + self.test.samples)
            with replacing(path) as draft, draft.open("w") as file:
                for image in track(paths, method):
                    print(proposal_line(ranked(proposer, read_image(image), image, max(COUNTS))), file=file)
        return path

    def _read(self, method: str) -> list[Floats]:
        return ProposalFile(self._file(method)).boxes_for(self.test)

    def _remembered(self, name: str, measure: Callable[[], Any]) -> Any:
        path = self.out / RESULTS_NAME
        asked = {
            "format_version": FORMAT_VERSION,
            "preset": self.preset_name,
            "changes": json.loads(json.dumps(leaves(plain_changes(self.changes)))),  # as they are read back
            "epochs": self.epochs,
            "training_images": len(self.train),
            "test_images": len(self.test),
            "data": self._digest,
        }
        kept: dict[str, Any] = asked | {"results": {}}
        if path.exists():
            kept = read_json(path, dict[str, Any], "a study's results")
        if kept.get("format_version") in (1, 2):
            kept = _upgraded(kept)
        for key, value in asked.items():
            if kept.get(key) != value:
                then = "other images or labels" if key == "data" else f"{key} = {kept.get(key)}"
                raise TrainingError(f"{self.out} was started with {then}; repeat its command")
        if name not in kept["results"]:
            write_text(path, json.dumps(kept, indent=1))
            note(f"Measuring {name}.")
            kept["results"][name] = measure()
            write_text(path, json.dumps(kept, indent=1))
        return kept["results"][name]


def _upgraded(kept: dict[str, Any]) -> dict[str, Any]:
    """Earlier formats have the settings' earlier names, also where a result's name spells out its changes."""
    results = {
        re.sub(r"(?<=')[\w.]+(?=':)", lambda setting: current_name(setting[0]), name): result
        for name, result in kept["results"].items()
    }
    return kept | {
        "format_version": FORMAT_VERSION,
        "changes": upgraded_changes(kept["changes"]),
        "results": results,
    }
