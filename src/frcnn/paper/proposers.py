"""Proposals from outside the network: Selective Search, EdgeBoxes, or a file."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from frcnn.config.spec import ModelSpec
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.detections import Detections
from frcnn.data.images import Pixels, resized_pixels
from frcnn.evaluation.image_index import ImageIndex
from frcnn.evaluation.submissions.detect_lines import read_detections
from frcnn.inference.detector import PROPOSAL_CLASSES, Proposer
from frcnn.paper.specs import PaperHeadSpec, ProposalSpec
from frcnn.structures.boxes import Floats, Size, area, clip, rescale
from frcnn.utils.errors import DatasetError, FrcnnError, ModelError, SettingError
from frcnn.utils.files import PathLike

SELECTIVE_SEARCH = "selective-search"
EDGE_BOXES = "edge-boxes"
CLASSICAL = (SELECTIVE_SEARCH, EDGE_BOXES)
_LONG_SIDE = 500  # that of VOC's photos, on which both methods were tuned
_MIN_SIDE = 16  # the edge detector's own patch
_MAX_EDGE_BOXES = 10_000


def proposer_of(model: ModelSpec) -> Proposer | None:
    """None, where the network makes its own proposals."""
    spec = model.head.proposals if isinstance(model.head, PaperHeadSpec) else ProposalSpec()
    if spec.method in CLASSICAL:
        return classical_proposer(spec.method, spec.path)
    if spec.method == "file":
        if not Path(spec.path).is_file():
            fault = f"{spec.path} is no file; " if spec.path else ""
            raise SettingError(f"{fault}give the file of proposals with --set head.proposals.path=FILE")
        return ProposalFile(Path(spec.path))
    if spec.path:
        raise SettingError(f"to take the proposals in {spec.path}, add --set head.proposals.method=file")
    return None


def classical_proposer(method: str, edge_model: PathLike | None = None) -> Proposer:
    _require_opencv_contrib(method)
    find = _selective_search if method == SELECTIVE_SEARCH else _edge_boxes(str(edge_model or ""))

    def propose(image: Image.Image, _: Path | None) -> Floats:
        size = Size(*(max(round(side * _LONG_SIDE / max(image.size)), _MIN_SIDE) for side in image.size))
        boxes = np.array(find(resized_pixels(image, size)), np.float32).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        return rescale(clip(boxes, size), size, Size(*image.size))

    return propose


def ranked(proposer: Proposer, image: Image.Image, path: Path | None, count: int) -> Detections:
    """An image's best proposals, with scores that only give their order."""
    boxes = proposer(image, path)[:count]
    ranks = np.arange(len(boxes))
    return Detections(boxes, 1 - ranks / count, np.zeros_like(ranks), PROPOSAL_CLASSES, *image.size, path)


def proposal_line(found: Detections) -> str:
    """A line of a file of proposals: that of `detect --json`, rounded, since there are thousands of boxes."""
    boxes = found.boxes.astype(float).round(1)
    return json.dumps(replace(found, boxes=boxes, scores=found.scores.astype(float).round(6)).to_dict())


def _require_opencv_contrib(method: str) -> None:
    """All of OpenCV's packages install as cv2, so another program's plain one can take the place of ours."""
    try:
        import cv2
    except ModuleNotFoundError as error:
        raise FrcnnError(
            f"{method} needs OpenCV, which comes with frcnn's extra `opencv`; "
            "run `pip install '.[opencv]'` in frcnn's folder"
        ) from error
    if not hasattr(getattr(cv2, "ximgproc", None), "createEdgeBoxes"):
        raise FrcnnError(
            f"{method} needs OpenCV's contrib modules, which the installed OpenCV lacks; "
            "uninstall every opencv package, and run `pip install opencv-contrib-python-headless`"
        )


def _selective_search(pixels: Pixels) -> object:
    from cv2 import ximgproc

    search = ximgproc.segmentation.createSelectiveSearchSegmentation()
    search.setBaseImage(np.ascontiguousarray(pixels[..., ::-1]))
    search.switchToSelectiveSearchFast()
    return search.process()


def _edge_boxes(model: str) -> Callable[[Pixels], object]:
    import cv2

    if not model or not Path(model).is_file():
        raise ModelError(
            f"{f'{model} does not exist; ' if model else ''}EdgeBoxes needs the path of its edge model, "
            "which is testdata/cv/ximgproc/model.yml.gz in the repository opencv/opencv_extra"
        )
    try:
        detector = cv2.ximgproc.createStructuredEdgeDetection(model)
    except (cv2.error, SystemError) as error:
        raise ModelError(f"{model} is not an edge model of OpenCV") from error

    def find(pixels: Pixels) -> object:
        edges = detector.detectEdges(pixels.astype(np.float32) / 255)
        angles = detector.computeOrientation(edges)
        # Its defaults are the setting for an IoU of 0.7, which the paper used.
        boxes = cv2.ximgproc.createEdgeBoxes(maxBoxes=_MAX_EDGE_BOXES)
        return boxes.getBoundingBoxes(detector.edgesNms(edges, angles), angles)[0]

    return find


class ProposalFile:
    """The lines that `frcnn propose` prints. They are read when the first image is asked for."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @cached_property
    def _content(self) -> tuple[ImageIndex, list[tuple[Floats, Size]]]:
        samples = []
        lines = []
        for found in read_detections(self._path):
            assert found.image is not None
            samples.append(Sample(found.image.stem, found.image, self._path))
            boxes = found.boxes.reshape(-1, 4)[np.argsort(-found.scores, kind="stable")]
            lines.append((boxes.astype(np.float32), Size(found.width, found.height)))
        return ImageIndex(samples), lines

    def __call__(self, image: Image.Image, path: Path | None) -> Floats:
        if path is None:
            raise SettingError(f"{self._path} holds the proposals of files, and this image is none")
        return self._boxes_of(path, Size(*image.size))

    def boxes_for(self, dataset: Dataset) -> list[Floats]:
        return [self._boxes_of(sample.path, sample.size or Size(0, 0)) for sample in dataset.samples]

    def _boxes_of(self, path: Path, size: Size) -> Floats:
        index, lines = self._content
        if len(matches := index.at(str(path.absolute()))) != 1:
            raise DatasetError(
                f"{self._path} must have exactly one line for {path}; make it with `frcnn propose`, "
                "or --set head.proposals.method=selective-search"
            )
        boxes, stated = lines[matches[0]]
        # They may have been found in a resized copy. A line without a size has sides of 1.
        boxes = clip(rescale(boxes, stated, size) if min(stated) > 1 else boxes, size)
        return boxes[area(boxes) > 0]
