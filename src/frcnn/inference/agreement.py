"""Whether an exported file gives the detections of the model that it was made from.

The two round their pixels and sums a little differently. That can tip NMS wherever two boxes tie in score or
overlap by just its threshold, so only the detections that survive a slight noise are demanded.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.special import logit

from frcnn.data.detections import Detections
from frcnn.data.images import Pixels
from frcnn.inference.detector import Detector, without_masks
from frcnn.structures.boxes import Flags, Size, iou, sides
from frcnn.structures.corners import rotated_iou

TRIAL_SIZES = (Size(640, 480), Size(300, 900), Size(1200, 400), Size(40, 30))
_COMPARED = 15  # of each image's best detections
_SEARCHED = 500
_NOISE_TRIALS = 2
_NEGLIGIBLE_GAP = 5e-4  # YOLO's scores are linear, so near 0 their log odds are mere rounding


class Tolerance(NamedTuple):
    noise: int
    """The grey levels by which pixels are disturbed, to see which detections are stable."""
    min_iou: float
    max_logit_gap: float
    """Scores are compared as log odds, which tells apart those near 0 too."""
    min_fraction: float
    """Of the stable detections, which the file must give too."""


FLOAT32 = Tolerance(noise=1, min_iou=0.9, max_logit_gap=0.1, min_fraction=0.95)
INT8 = Tolerance(noise=8, min_iou=0.5, max_logit_gap=1, min_fraction=0.85)


class Agreement(NamedTuple):
    agreeing: int
    compared: int
    suffices: bool


def agreement(
    original: Detector,
    exported: Detector,
    photo: Image.Image,
    tolerance: Tolerance,
    sizes: Sequence[Size] = TRIAL_SIZES,
) -> Agreement:
    """Whether the boxes and the scores agree."""
    original = without_masks(original)
    exported = without_masks(exported)
    rng = np.random.default_rng(0)
    trials = [np.asarray(photo.resize(size)) for size in sizes]
    wanted = [original.detect(pixels, 0, max_detections=_COMPARED) for pixels in trials]
    agrees = [
        _found_again(one, exported, pixels, tolerance) for one, pixels in zip(wanted, trials, strict=True)
    ]
    is_exact = all(flags.all() for flags in agrees)  # and then it does not matter which are stable
    verdicts = []
    for pixels, one, flags in zip(trials, wanted, agrees, strict=True):
        is_stable = np.ones_like(flags)
        for _ in range(0 if is_exact else _NOISE_TRIALS):
            noisy = (pixels + rng.integers(-tolerance.noise, tolerance.noise + 1, pixels.shape)).clip(0, 255)
            is_stable &= _found_again(one, original, noisy.astype(np.uint8), tolerance)
        verdicts += flags[is_stable].tolist()
    # All places in a blank image score alike, so which boxes survive is chance, but the best score is not.
    blank = Image.new("RGB", sizes[0], "white")
    best, best_exported = (
        model.detect(blank, 0, max_detections=1).scores.sum() for model in (original, exported)
    )
    # The logistic function's slope is at most a quarter.
    verdicts.append(bool(abs(best - best_exported) <= tolerance.max_logit_gap / 4))
    needed = max(int(tolerance.min_fraction * len(verdicts)), 1)
    return Agreement(sum(verdicts), len(verdicts), sum(verdicts) >= needed)


def masks_agree(original: Detector, exported: Detector, photo: Image.Image, tolerance: Tolerance) -> bool:
    """Whether the boxes that both find typically hold the same mask."""
    wanted = original.detect(photo, 0, max_detections=_COMPARED)
    found = exported.detect(photo, 0.9 * float(wanted.scores.min(initial=1)))
    alike = (wanted.labels[:, None] == found.labels) * iou(wanted.boxes, found.boxes)
    differences = []
    for row in np.flatnonzero(alike.max(axis=1, initial=0) >= tolerance.min_iou):
        ours = wanted[row].mask
        theirs = found[alike[row].argmax()].mask
        assert ours is not None and theirs is not None
        differences.append((ours ^ theirs).sum() / max((ours | theirs).sum(), 1))
    return not differences or bool(np.median(differences) <= 1 - tolerance.min_iou)


def _found_again(wanted: Detections, detector: Detector, pixels: Pixels, tolerance: Tolerance) -> Flags:
    # No lower score can be alike, and a higher threshold saves time.
    lowest = float(wanted.scores.min(initial=1)) * np.exp(-tolerance.max_logit_gap) - _NEGLIGIBLE_GAP
    found = detector.detect(pixels, max(lowest, 0), max_detections=_SEARCHED)
    wanted_odds, found_odds = (logit(part.scores.clip(1e-6, 0.99)) for part in (wanted, found))
    alike = (wanted.labels[:, None] == found.labels) & (iou(wanted.boxes, found.boxes) >= tolerance.min_iou)
    if wanted.corners is not None and found.corners is not None:
        rows, columns = np.nonzero(alike)
        alike[rows, columns] = rotated_iou(wanted.corners[rows], found.corners[columns]) >= tolerance.min_iou
    if wanted.keypoints is not None and found.keypoints is not None:
        gaps = np.median(abs(wanted.keypoints[:, None] - found.keypoints)[..., :2].max(axis=3), axis=2)
        alike &= gaps <= (1 - tolerance.min_iou) * sides(wanted.boxes).max(axis=1)[:, None]
    scores_alike = abs(wanted_odds[:, None] - found_odds) <= tolerance.max_logit_gap
    scores_alike |= abs(wanted.scores[:, None] - found.scores) <= _NEGLIGIBLE_GAP
    return (alike & scores_alike).any(axis=1)
