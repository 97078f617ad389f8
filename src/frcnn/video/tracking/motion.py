"""A Kalman filter with constant velocity for each track's centre, run on all tracks at once.

Time is in frames. Uncertainty is in units of the box's size and is the same along both axes, so that
three numbers hold a track's covariance.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from frcnn.structures.boxes import Floats, sides

Tracks = NDArray[Any]
"""A structured array with a row for each track, whose fields include `MOTION`."""

MOTION = [
    ("centre", float, 2),
    ("velocity", float, 2),
    ("sides", float, 2),
    ("centre_variance", float),
    ("covariance", float),
    ("velocity_variance", float),
]

_MEASUREMENT_VARIANCE = 0.08**2
_DRIFT_VARIANCE = 0.03**2
_ACCELERATION_VARIANCE = 0.003**2
_FIRST_VELOCITY_VARIANCE = 0.3**2
_TURN_DEVIATIONS = 3.0
_TURN_DOUBT = 10.0
_MIN_CUT = 0.3
_GROWING_GAIN = 0.15
_SHRINKING_GAIN = 0.07


def centres(boxes: Floats) -> Floats:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def boxes_of(tracks: Tracks) -> Floats:
    centre = tracks["centre"]
    half = tracks["sides"] / 2
    return np.concatenate([centre - half, centre + half], axis=1)


def start(tracks: Tracks, boxes: Floats) -> None:
    tracks["centre"] = centres(boxes)
    tracks["sides"] = sides(boxes)
    tracks["centre_variance"] = _MEASUREMENT_VARIANCE
    tracks["velocity_variance"] = _FIRST_VELOCITY_VARIANCE


def predict(tracks: Tracks, frames: int) -> None:
    covariance = tracks["covariance"]
    velocity_variance = tracks["velocity_variance"]
    tracks["centre"] += frames * tracks["velocity"]
    tracks["centre_variance"] += (
        frames * (2 * covariance + frames * velocity_variance + _DRIFT_VARIANCE)
        + _ACCELERATION_VARIANCE * frames**3 / 3
    )
    covariance += frames * velocity_variance + _ACCELERATION_VARIANCE * frames**2 / 2
    velocity_variance += _ACCELERATION_VARIANCE * frames


def correct(tracks: Tracks, boxes: Floats) -> None:
    """Take in a box for each track."""
    error = centres(boxes) - tracks["centre"]
    growth = sides(boxes) - tracks["sides"]
    # An object that goes behind something loses one edge, so a box that shrinks is judged by its other edge.
    is_cut = growth < -_MIN_CUT * tracks["sides"]
    hidden_side = np.where(is_cut, -np.sign(error), 0)
    error -= hidden_side * growth / 2
    growth *= np.where(growth < 0, _SHRINKING_GAIN, _GROWING_GAIN)
    # A box that lies far from the prediction means a turn or a stop, so the filter must learn afresh.
    for row in np.flatnonzero(np.hypot(*error.T) > _TURN_DEVIATIONS * deviations(tracks)):
        for name in ("centre_variance", "covariance", "velocity_variance"):
            tracks[name][row] *= _TURN_DOUBT
    variance = tracks["centre_variance"] + _MEASUREMENT_VARIANCE
    centre_gain = tracks["centre_variance"] / variance
    velocity_gain = tracks["covariance"] / variance
    tracks["centre"] += centre_gain[:, None] * error + hidden_side * growth / 2
    tracks["velocity"] += velocity_gain[:, None] * error
    tracks["sides"] += growth
    tracks["velocity_variance"] -= velocity_gain * tracks["covariance"]
    tracks["covariance"] *= 1 - centre_gain
    tracks["centre_variance"] *= 1 - centre_gain


def deviations(tracks: Tracks) -> Floats:
    """The standard deviation, in pixels, of where each track's next box will lie."""
    return np.sqrt((tracks["centre_variance"] + _MEASUREMENT_VARIANCE) * tracks["sides"].prod(axis=1))
