"""Running one of transformers' zero-shot detectors for a `Detector`, so that words are its classes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frcnn.config.spec import InputSpec
from frcnn.data.images import Pixels
from frcnn.inference.backend import Selection
from frcnn.inference.feeder import Feeder
from frcnn.model.runtime import Runtime
from frcnn.structures.boxes import Floats, Size, area, clip, nms
from frcnn.structures.calibration import Calibration
from frcnn.structures.instances import ArrayInstances, Instances
from frcnn.structures.provenance import Provenance
from frcnn.utils.errors import SettingError

_NMS_IOU = 0.5
_CAPTION = "a {}"  # OWL's text encoder does as well with this as with longer ones, and worse with none
_OWL_VIT = Calibration(slope=1.5, bias=1.5, threshold=0.35)
"""A compromise between OWL-ViT B/32's fits on training photos of the aquarium set and of VOC."""
_UNCALIBRATED = Calibration(threshold=0.3)


class WordBackend:
    gives_masks = False
    provenance = Provenance()

    def __init__(
        self, model: Any, processor: Any, words: Sequence[str], runtime: Runtime, damps_runners_up: bool
    ) -> None:
        """With `damps_runners_up`, only a box's likeliest word can reach the default threshold."""
        self._damps_runners_up = damps_runners_up
        self._model = model.to(runtime.device).eval().requires_grad_(False)
        self._processor = processor
        self._runtime = runtime
        self._family: str = model.config.model_type
        if self._family.startswith("owl"):
            _encode_once(getattr(model, self._family).text_model)
        self._calibration = _OWL_VIT if self._family == "owlvit" else _UNCALIBRATED
        self.classes = tuple(words)
        self._prompts = [self._prompt(word) for word in words]
        self._check_lengths()
        self.input = _input_of(processor.image_processor)
        self.feeder = Feeder(self.input)
        self.batch_size = runtime.inference_batch_size
        self.threshold = self._calibration.threshold
        self.best_thresholds: Mapping[str, float | None] = {}

    def detect(
        self, pixels: Pixels, selection: Selection, proposals: Sequence[Floats]
    ) -> list[ArrayInstances]:
        count, height, width, _ = pixels.shape
        inputs = self._processor(
            images=list(pixels),
            text=[self._prompts] * count,
            input_data_format="channels_last",
            return_tensors="pt",
        ).to(self._runtime.device)
        with torch.inference_mode(), self._runtime.autocast():
            logits, boxes = self._logits_and_boxes(inputs)
        scores = logits.float().sigmoid().cpu().numpy()
        centres, sides = np.split(boxes.float().cpu().numpy(), 2, axis=-1)
        corners = np.concatenate([centres - sides / 2, centres + sides / 2], axis=-1)
        # OWLv2 pads its input to a square, of which its boxes are fractions.
        corners *= (
            max(width, height) if self._family == "owlv2" else np.array([width, height] * 2, np.float32)
        )
        corners = clip(corners, Size(width, height))
        return [self._selected(*image, selection) for image in zip(corners, scores, strict=True)]

    def propose(self, pixels: Pixels, proposals: Sequence[Floats]) -> list[ArrayInstances]:
        raise SettingError("a detector of words has no proposals")

    @property
    def _reads_one_text(self) -> bool:
        """Grounding DINO reads all the words as one text, with a full stop after each, and scores tokens."""
        return self._family.endswith("grounding-dino")

    def _prompt(self, word: str) -> str:
        phrase = word.replace("_", " ").replace(".", " ")
        return _CAPTION.format(phrase) if self._family.startswith("owl") else phrase

    def _check_lengths(self) -> None:
        tokenizer = self._processor.tokenizer
        lengths = [len(tokens) for tokens in tokenizer(self._prompts, verbose=False).input_ids]
        # Joined, each phrase has a full stop in place of its two marks.
        if self._reads_one_text and sum(lengths) - len(lengths) + 2 > self._model.config.max_text_len:
            raise SettingError(f"{len(lengths)} words are more than this model can read at once; give fewer")
        if max(lengths) > tokenizer.model_max_length:
            longest = self.classes[lengths.index(max(lengths))]
            raise SettingError(
                f"{longest!r} is longer than this model can read; shorten it, or put commas between classes"
            )

    def _logits_and_boxes(self, inputs: Any) -> tuple[Tensor, Tensor]:
        """[N, Q, K] logits for the words, and [N, Q, 4] centres and sides as fractions of the input."""
        outputs = self._model(**inputs)
        if self._family == "omdet-turbo":
            return outputs.decoder_class_logits, outputs.decoder_coord_logits
        if not self._reads_one_text:
            return outputs.logits, outputs.pred_boxes
        is_stop = inputs.input_ids[0] == self._processor.tokenizer.convert_tokens_to_ids(".")
        stops = is_stop.nonzero()[:, 0].tolist()
        spans = zip([0, *stops], stops, strict=False)
        logits = [outputs.logits[..., before + 1 : stop].amax(dim=-1) for before, stop in spans]
        return torch.stack(logits, dim=-1), outputs.pred_boxes

    def _selected(self, boxes: Floats, scores: Floats, selection: Selection) -> ArrayInstances:
        """The detections among all pairs of [Q, 4] boxes and words, which have [Q, K] raw scores."""
        rows, labels = np.indices(scores.shape).reshape(2, -1)
        chances = self._calibration(scores.ravel())
        if self._damps_runners_up:  # which keeps their order, since the likeliest word is often too general
            damped = self.threshold * np.tanh(chances / self.threshold)
            chances = np.where(labels == scores.argmax(axis=1)[rows], chances, damped)
        found: ArrayInstances = Instances(boxes[rows], chances, labels)
        found = found[selection.keeps(found) & (area(found.boxes) > 0)]
        return found[nms(found.boxes, found.scores, _NMS_IOU, selection.max_detections, found.labels)]


def _encode_once(text_model: Any) -> None:
    """OWL would encode the same words again for every photo."""
    encode = text_model.forward
    by_batch: dict[int, Any] = {}

    def remembered(input_ids: Tensor, **options: Any) -> Any:
        if len(input_ids) not in by_batch:
            by_batch[len(input_ids)] = encode(input_ids=input_ids, **options)
        return by_batch[len(input_ids)]

    text_model.forward = remembered


def _input_of(image_processor: Any) -> InputSpec:
    """The size that the processor wants, so that it need not resample an image a second time."""
    size = image_processor.size
    if size.longest_edge:
        return InputSpec(size.longest_edge, size_divisor=1, short_side=size.shortest_edge)
    return InputSpec(size.height, size_divisor=1, square=not getattr(image_processor, "do_pad", False))
