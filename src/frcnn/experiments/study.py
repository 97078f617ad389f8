"""Training and scoring the rows of the tables. All that is finished is kept, so a study can be resumed."""

import hashlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import torch

from frcnn.core.boxes import Floats, Size, rescale
from frcnn.core.console import note, track
from frcnn.core.errors import TrainingError
from frcnn.core.files import replacing, write_text
from frcnn.core.presets import Preset, preset_named, proposing, with_changes
from frcnn.core.schemes import stages_of
from frcnn.core.spec import ProposalSpec
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.files import read_json
from frcnn.data.images import read_image, resized_pixels
from frcnn.evaluation.case import make_case
from frcnn.evaluation.protocols import protocol_named
from frcnn.evaluation.recall import COUNTS, recall_curves
from frcnn.evaluation.results import Naming, collect
from frcnn.evaluation.scoring import score
from frcnn.experiments.plan import BASE, EDGE_BOXES, RIVAL, SELECTIVE_SEARCH, Changes, Row, Training
from frcnn.inference.proposers import ProposalFile, proposal_line, proposer_for, ranked
from frcnn.model.anatomy import time_steps
from frcnn.model.network import FasterRcnn
from frcnn.model.runtime import Runtime, TorchBackend
from frcnn.training.batches import Batches, CachedBatches, ViewKey
from frcnn.training.cache import FeatureCache
from frcnn.training.run import Request, run_training
from frcnn.training.run_folder import fingerprints
from frcnn.training.schedule import Budget
from frcnn.training.splits import NO_VALIDATION
from frcnn.training.validation import predict
from frcnn.weights.model_file import MODEL_NAME, load_model, read_header
from frcnn.weights.pretrained import sha256_of

FORMAT_VERSION = 1
_REPEATS = 5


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
            proposer_for(ProposalSpec("edge-boxes", str(self.edge_model)))
        if self.rival:
            read_header(self.rival)

    @cached_property
    def preset(self) -> Preset:
        return with_changes(preset_named(self.preset_name), self._shared_changes)

    def can_measure(self, row: Row) -> bool:
        return not (row.proposer is RIVAL and not self.rival) and not (
            row.detector.proposals == EDGE_BOXES and not self.edge_model
        )

    def mean_ap(self, row: Row) -> float:
        """By VOC 2007's protocol, in percent."""

        def measure() -> float:
            network, regions = self._network(row.detector), None
            if row.proposer:
                regions = self._proposals(row.proposer, row.changes)
                network.spec = with_changes(network.spec, {"rpn.proposals": row.changes["rpn.proposals"]})
            elif row.detector.proposals:
                regions = self._read(row.detector.proposals)
            samples = self.test.samples
            if regions is not None:
                samples = tuple(
                    replace(own, proposals=boxes) for own, boxes in zip(samples, regions, strict=True)
                )
            found = predict(network, self.runtime, self._batches(network, samples), samples, with_loss=False)[
                0
            ]
            case = make_case(self.test, collect(Naming(self.test), found.values()))
            return 100 * score(case, protocol_named("voc2007")).summary["mAP"]

        tested = f" with {row.proposer.name} {dict(row.changes)}" if row.proposer else ""
        if row.proposer is RIVAL and self.rival:
            tested += f" {sha256_of(self.rival / MODEL_NAME if self.rival.is_dir() else self.rival)[:8]}"
        return self._remembered(self._name(row.detector) + tested, measure)

    def recalls(self, method: str) -> dict[int, list[float]]:
        """The recall of `rpn` or of a classical method."""

        def measure() -> dict[int, list[float]]:
            most = proposing(max(COUNTS))
            return recall_curves(
                self.test, self._proposals(BASE, most) if method == "rpn" else self._read(method)
            )

        return {
            int(count): curve for count, curve in self._remembered(f"recall of {method}", measure).items()
        }

    def times(self) -> dict[str, list[float]]:
        """Table V, on the first test image."""

        def measure() -> dict[str, list[float]]:
            network, image = self._network(BASE), read_image(self.test.samples[0].path)
            size, search = (
                network.spec.input.size_for(Size(*image.size)),
                proposer_for(ProposalSpec("selective-search")),
            )
            assert search
            started = time.perf_counter()
            boxes = rescale(search(image, None)[: max(COUNTS)], Size(*image.size), size)
            searching = 1000 * (time.perf_counter() - started)
            backend, pixels = TorchBackend(network, self.runtime), resized_pixels(image, size)
            own, given = (
                list(time_steps(backend, pixels, _REPEATS, regions).values()) for regions in (None, boxes)
            )
            return {
                "Selective Search": [given[0], searching, given[2], given[0] + searching + given[2]],
                "RPN": own,
            }

        return self._remembered("times", measure)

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

    def _network(self, training: Training, changes: Changes | None = None) -> FasterRcnn:
        if training is RIVAL:
            assert self.rival
            path = self.rival
        else:
            path = self.out / "runs" / self._name(training)
            own = self._shared_changes | ({} if path.name == BASE.name else dict(training.changes))
            if training.proposals:
                own |= {"proposals.method": "file", "proposals.path": str(self._file(training.proposals))}
            preset = with_changes(self.preset, own)
            budget = Budget(self.epochs * len(stages_of(preset.model, preset.recipe)))
            request = Request(self.preset_name, own, None, NO_VALIDATION, training.seed)
            run_training(self.train, path, request, budget, self.runtime, resume=True)
        return load_model(path, with_changes(read_header(path).spec, changes or {})).to(self.runtime.device)

    def _batches(self, network: FasterRcnn, samples: tuple[Sample, ...]) -> Batches:
        recipe = self.preset.recipe
        if recipe.trained_stages:
            return Batches(network, self.runtime, samples, recipe.augmentation, 0)
        cache = FeatureCache(recipe.cache, Path(recipe.cache.folder))
        batches = CachedBatches(network, self.runtime, samples, recipe.augmentation, 0, cache)
        for sample in track(samples, "Test features"):
            batches.prepare(ViewKey(sample))
        return batches

    def _proposals(self, training: Training, changes: Changes) -> list[Floats]:
        """What a detector's RPN proposes for each test image, in the image's own pixels."""
        network, regions = self._network(training, changes), []
        batches = self._batches(network, self.test.samples)
        for sample in track(self.test.samples, "Proposing"):
            batch = batches.make([ViewKey(sample)])
            with torch.no_grad(), self.runtime.autocast():
                (proposals,) = network.propose(network.maps(batch.features), batch.sizes)
            assert sample.size is not None
            regions.append(rescale(proposals.boxes.cpu().numpy(), batch.sizes[0], sample.size))
        return regions

    def _file(self, method: str) -> Path:
        """The file of a classical method's proposals for all the images."""
        if not (path := self.out / f"{method}.jsonl").exists():
            spec = {"method": method, "path": "" if method == SELECTIVE_SEARCH else str(self.edge_model)}
            proposer = proposer_for(msgspec.convert(spec, ProposalSpec))
            assert proposer
            paths = list(dict.fromkeys(own.path.absolute() for own in self.train.samples + self.test.samples))
            with replacing(path) as draft, draft.open("w") as file:
                for own in track(paths, method):
                    print(proposal_line(ranked(proposer, read_image(own), own, max(COUNTS))), file=file)
        return path

    def _read(self, method: str) -> list[Floats]:
        file = ProposalFile(self._file(method))
        return [file.boxes_of(sample.path, sample.size or Size(0, 0)) for sample in self.test.samples]

    def _remembered(self, name: str, measure: Callable[[], Any]) -> Any:
        path = self.out / "study.json"
        asked = {
            "format_version": FORMAT_VERSION,
            "preset": self.preset_name,
            "changes": json.loads(json.dumps(dict(self.changes))),  # as they are read back
            "epochs": self.epochs,
            "training_images": len(self.train),
            "test_images": len(self.test),
            "data": self._digest,
        }
        kept: dict[str, Any] = (
            read_json(path, dict[str, Any], "a study's results") if path.exists() else asked | {"results": {}}
        )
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
