import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import frcnn
from frcnn.evaluation.curves import Curve, best_threshold


def curve(scores, hits, objects=2):
    return Curve(np.array(scores, float), np.cumsum(hits, dtype=int), objects, 1)


@pytest.mark.parametrize(
    ("lowest_kept", "highest_dropped", "expected"),
    [
        (0.6789, 0.2, 0.678),
        (0.7, 0.2, 0.7),
        (0.67896, 0.6781, 0.6789),
        (0.99996, 0.1, 0.999),
        (-1.234, -5, -1.24),
    ],
)
def test_a_threshold_is_rounded_down_but_not_to_the_next_score(lowest_kept, highest_dropped, expected):
    assert best_threshold(curve([1, lowest_kept, highest_dropped], [1, 1, 0])) == expected


def test_a_class_without_a_true_positive_has_no_threshold():
    curves = {"cat": curve([0.5], [1]), "dog": curve([0.5], [0]), "emu": curve([], [])}
    assert list(map(best_threshold, curves.values())) == [0.5, None, None]


@given(seed=st.integers(0, 2**31), spread=st.sampled_from([0.5, 1e-3, 1e-6]))
def test_a_threshold_keeps_the_same_detections_in_either_precision(seed, spread):
    rng = np.random.default_rng(seed)
    scores = np.sort(0.5 + spread * rng.uniform(-1, 1, 30)).astype(np.float32)[::-1]
    ranked = curve(scores, [1, *rng.integers(2, size=29)], objects=30)
    printed, kept = float(str(best_threshold(ranked))), ranked.scores >= ranked.best().threshold
    assert ((ranked.scores >= printed) == kept).all()
    assert ((scores >= np.float32(printed)) == kept).all()


def test_a_model_that_is_run_at_its_best_threshold_gives_the_best_figures(few_shapes, detector):
    curves = frcnn.evaluate(few_shapes, detector, protocol="voc2010").curves
    thresholds = {name: best_threshold(one) for name, one in curves.items() if one.best().f1}
    assert thresholds
    for name, threshold in thresholds.items():
        again = frcnn.evaluate(few_shapes, detector, protocol="voc2010", threshold=threshold).curves[name]
        assert again.at(0)[1:] == curves[name].best()[1:]
