"""`Tracker`, on boxes whose identities and crossings are known."""

import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from matplotlib.path import Path as Polygon
from PIL import Image

import frcnn
from clips import RED, colour_detector, picture_of
from frcnn.video.tracking.appearance import histograms

DOWN_THE_MIDDLE = (300, 100, 300, 400)


def box(x, y=200, side=40):
    return [x - side / 2, y - side / 2, x + side / 2, y + side / 2]


def found_at(*boxes, frame=None, score=0.9, labels=None):
    labels = np.array(labels or [0] * len(boxes), int)
    columns = np.array(boxes, float).reshape(-1, 4), np.full(len(boxes), score), labels
    return frcnn.Detections(*columns, ("car", "bus"), 640, 480, frame=frame)


def started(**options):
    """A tracker past its first frame, in which every track is confirmed at once."""
    tracker = frcnn.Tracker(**options)
    tracker.update([])
    return tracker


def crossings(xs, y=200, line=DOWN_THE_MIDDLE):
    tracker = started(lines=[line])
    last = [tracker.update(found_at(box(x, y))) for x in xs][-1]
    return tuple(last.lines[0].counts.get("car", {"in": 0, "out": 0}).values())


@pytest.mark.parametrize(("score", "frames"), [(0.9, 2), (0.8, 3), (0.3, 4)])
def test_a_track_is_confirmed_sooner_the_better_it_scores(score, frames):
    tracker = started()
    ids = [tracker.update(found_at(box(100 + 3 * n), score=score)).ids for n in range(frames)]
    assert ids == [[None]] * (frames - 1) + [[1]]


def test_the_detections_come_back_as_they_were_and_a_blip_gets_no_id():
    tracker = frcnn.Tracker()
    assert tracker.update(found_at(box(100), box(200))).ids == [1, 2]
    found = found_at(box(500), box(203), box(103))
    tracked = tracker.update(found)
    assert (tracked.ids, tracked[1:].ids, found.ids) == ([None, 2, 1], [2, 1], None)
    assert tracked.boxes.tolist() == found.boxes.tolist()
    assert "counts" not in tracked.to_dict()
    assert tracker.update(found_at()).seen == {"car": 2}


@pytest.mark.parametrize(("hidden", "expected"), [(1, 1), (40, 1), (41, 2)])
def test_an_id_outlasts_an_occlusion_up_to_the_patience(hidden, expected):
    tracker = frcnn.Tracker()
    for n in range(hidden + 12):
        tracked = tracker.update(found_at() if 10 <= n < 10 + hidden else found_at(box(50 + 5 * n)))
    assert (tracked.ids, tracked.seen) == ([expected], {"car": expected})


@pytest.mark.parametrize(("seen_at", "hidden"), [([325], 3), ([325], 21), ([325, 311], 20)])
def test_a_track_that_was_hardly_seen_is_not_revived_far_away(seen_at, hidden):
    tracker = frcnn.Tracker(lines=[DOWN_THE_MIDDLE])
    for xs in [*([x] for x in seen_at), *[[]] * hidden, [17], [20], [23]]:
        tracked = tracker.update(found_at(*(box(x, side=140) for x in xs)))
    assert (tracked.ids, tracked.lines[0].counts) == ([2], {})


def test_a_box_that_was_seen_once_keeps_its_id_where_it_was():
    tracker = frcnn.Tracker()
    for found in (found_at(box(100)), found_at(), found_at(), found_at(box(104))):
        tracked = tracker.update(found)
    assert tracked.ids == [1]


def test_a_row_names_a_zone_only_if_the_zone_counts_it():
    tracker = frcnn.Tracker(zones=[(0, 0, 640, 0, 640, 480, 0, 480)])
    duplicated = tracker.update(found_at(box(100), box(101), labels=[0, 1]))
    with_stray = tracker.update(found_at(box(100), box(400)))
    for tracked in (duplicated, with_stray):
        assert tracked.zones[0].counts == {"car": 1}
        assert [row["zone"] for row in tracked.to_records()] == ["1", None]
        assert [row["zone"] for row in replace(tracked[::-1], track_ids=None).to_records()] == [None, "1"]


def test_two_alike_that_pass_through_each_other_keep_their_ids():
    tracker = frcnn.Tracker()
    for n in range(41):
        boxes = [box(200 + 5 * n), box(400 - 5 * n)]
        tracked = tracker.update(found_at(*boxes[: 1 if abs(n - 20) < 3 else 2]))  # NMS leaves one of them
    assert tracked.ids == [1, 2]


@pytest.mark.parametrize("every", [1, 3])
def test_an_object_that_never_overlaps_itself_is_followed_there_and_back(every):
    tracker, xs = frcnn.Tracker(), [*range(20, 600, 30), *range(560, 0, -30)]
    ids = {
        tracker.update(found_at(box(x, side=28 if every == 3 else 36), frame=n * every)).ids[0]
        for n, x in enumerate(xs)
    }
    assert ids == {1}


def test_an_object_that_enters_where_another_left_is_a_new_one():
    tracker = frcnn.Tracker()
    for x in range(560, 640, 8):
        tracker.update(found_at(box(x)))
    for _ in range(10):
        tracker.update(found_at())
    assert [tracker.update(found_at(box(x))).ids for x in (630, 622)] == [[None], [2]]


def test_a_faint_box_continues_a_track_and_starts_none():
    tracker = frcnn.Tracker(threshold=0.5, patience=0)
    tracker.update(found_at(box(100)))
    assert [tracker.update(found_at(box(100), box(300), score=0.3)).ids for _ in range(6)][-1] == [1, None]


def test_what_fell_short_of_the_detectors_threshold_keeps_a_track_alive():
    detector, tracker = colour_detector(), frcnn.Tracker(patience=0)
    pictures = [picture_of((RED, 20 + 2 * n, 60, 80 if 2 <= n < 8 else 255)) for n in range(9)]
    assert [tracker.update(detector.detect(pixels)).ids for pixels in pictures] == [[1]] * 2 + [[]] * 6 + [
        [1]
    ]


def test_an_object_is_counted_once_under_its_usual_class():
    tracker = frcnn.Tracker(lines=[DOWN_THE_MIDDLE])
    for n in range(20):
        labels = {0: [1], 5: [0, 1], 6: [0, 1], 7: [0, 1], 13: [1]}.get(n, [0])  # a bus, or both at once
        tracked = tracker.update(found_at(*[box(250 + 4 * n)] * len(labels), labels=labels))
    assert (tracked.seen, tracked.lines[0].counts) == ({"car": 1}, {"car": {"in": 1, "out": 0}})


RED_OVER_BLUE, BLUE_OVER_RED = [(200, 30, 30), (30, 30, 200)], [(30, 30, 200), (200, 30, 30)]


def people_at(tracker, *people, with_image=True):
    """The ids of people who are each a place, and the colours of a shirt and of trousers."""
    pixels = np.full((240, 640, 3), 128, np.uint8)
    for x, (shirt, trousers) in people:
        pixels[180:200, x - 20 : x + 20] = shirt
        pixels[200:220, x - 20 : x + 20] = trousers
    return tracker.update([box(x) for x, _ in people], image=pixels if with_image else None).ids


@pytest.mark.parametrize(("with_image", "expected"), [(True, [1, 2]), (False, [2, 1])])
def test_two_who_meet_out_of_sight_and_turn_back_are_told_apart_by_their_colours(with_image, expected):
    tracker = frcnn.Tracker()
    for gap in [*range(60, 20, -2), *[None] * 15, *range(20, 40, 2)]:
        people = [(300 - gap, RED_OVER_BLUE), (300 + gap, BLUE_OVER_RED)] if gap else []
        ids = people_at(tracker, *people, with_image=with_image)
    assert ids == expected


@pytest.mark.parametrize(
    ("hidden", "clothes", "expected"),
    [
        (40, RED_OVER_BLUE, 1),
        (5, BLUE_OVER_RED, 2),  # a stranger in its place
        (0, BLUE_OVER_RED, 1),  # the light has changed
    ],
)
def test_whoever_comes_out_of_hiding_must_look_the_same(hidden, clothes, expected):
    tracker = frcnn.Tracker()
    for people in [[(100, RED_OVER_BLUE)]] * 5 + [[]] * hidden + [[(100, clothes)]] * 2:
        ids = people_at(tracker, *people)
    assert ids == [expected]


def test_a_twin_who_appears_elsewhere_is_another_object():
    tracker = frcnn.Tracker()
    for people in [[(100, RED_OVER_BLUE)]] * 5 + [[]] * 5 + [[(200, RED_OVER_BLUE)]] * 2:
        ids = people_at(tracker, *people)
    assert ids == [2]


def test_frames_may_come_with_and_without_their_images():
    tracker = frcnn.Tracker()
    for n in range(4):
        assert people_at(tracker, (100 + 25 * n, RED_OVER_BLUE), with_image=n % 2) == [1]


def test_colours_are_compared_band_by_band():
    picture = Image.new("RGB", (40, 40), "red")
    picture.paste("blue", (20, 30, 40, 40))
    red, mostly_red, beyond_the_edge = histograms(
        picture, np.array([[0, 0, 20, 40], [20, 0, 40, 40], [-30, -30, 10, 10]], float)
    )
    assert [red @ red, red @ mostly_red, red @ beyond_the_edge] == pytest.approx([1, 3 / 4, 1])


def test_boxes_that_hold_no_pixels_do_no_harm():
    tracker = frcnn.Tracker()
    boxes = [[5, 5, 5, 9], box(900), box(-900)]
    assert [tracker.update(boxes, image=picture_of()).ids for _ in range(2)] == [[None, 1, 2]] * 2


def test_an_image_may_be_smaller_than_the_one_that_was_detected_in():
    tracker = frcnn.Tracker()
    for colour in ["red", None, "blue", "blue"]:
        half = Image.new("RGB", (320, 240))
        half.paste(colour or "black", (40, 90, 60, 110))
        ids = tracker.update(found_at(*[box(100)] * bool(colour)), image=half).ids
    assert ids == [2]


def test_a_second_video_starts_new_tracks():
    tracker = frcnn.Tracker()
    assert [tracker.update(found_at(box(100), frame=n)).ids for n in (0, 1, 0, 1)] == [[1], [1], [None], [2]]


APPROACH, JITTER, DEPARTURE = [*range(240, 300, 6)], [306, 294] * 10, [*range(306, 360, 6)]


@pytest.mark.parametrize(
    ("xs", "expected"),
    [
        (APPROACH + DEPARTURE, (1, 0)),
        ((APPROACH + DEPARTURE)[::-1], (0, 1)),
        ([*APPROACH, 300, 300, *DEPARTURE], (1, 0)),
        (APPROACH + JITTER + DEPARTURE, (1, 0)),
        (APPROACH + JITTER, (1, 0)),
        (APPROACH + DEPARTURE + DEPARTURE[::-1] + APPROACH[::-1], (1, 1)),
        (APPROACH + APPROACH[::-1], (0, 0)),
        (JITTER, (0, 0)),  # parked there from the start
        ([282, 304, 326, 348], (1, 0)),  # across before its track is confirmed
    ],
)
def test_crossings(xs, expected):
    assert crossings(xs) == expected


def test_a_line_has_ends_and_a_direction():
    assert crossings(APPROACH + DEPARTURE, y=90) == (0, 0)
    assert crossings(APPROACH + DEPARTURE, line=[(300, 400), (300, 100)]) == (0, 1)
    assert crossings(APPROACH + DEPARTURE, line=(250, 150, 350, 250)) == (1, 0)


@pytest.mark.parametrize("seed", range(8))
def test_ins_less_outs_say_on_which_side_a_wanderer_ends(seed):
    xs = [270, 280, *(290 + np.cumsum(np.random.default_rng(seed).integers(-12, 13, 30)))]
    end = 250 if seed % 2 else 350
    ins, outs = crossings([*xs, *np.linspace(xs[-1], end, 20)])
    assert ins - outs == (end > 300)


@pytest.mark.parametrize("seed", range(10))
def test_a_zone_holds_what_matplotlib_says(seed):
    rng = np.random.default_rng(seed)
    corners, centres = rng.uniform(0, 480, (3 + seed, 2)), rng.uniform(0, 480, (60, 2))
    tracked = frcnn.Tracker(zones=[corners]).update(found_at(*(box(*centre, side=1) for centre in centres)))
    assert tracked.zones[0].counts.get("car", 0) == Polygon(corners).contains_points(centres).sum()


def test_a_result_keeps_the_counts_of_its_own_frame():
    tracker = frcnn.Tracker(lines=[DOWN_THE_MIDDLE])
    results = [tracker.update(found_at(box(x))) for x in (280, 295, 310, 325, 310, 295)]
    assert [result.lines[0].counts.get("car") for result in results[1::2]] == [
        None,
        {"in": 1, "out": 0},
        {"in": 1, "out": 1},
    ]


BOXES = [box(100), box(300)]
THEIRS = SimpleNamespace(xyxy=np.array(BOXES), confidence=None, class_id=np.array([7, 2]), data={})


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ([BOXES], ["object"] * 2),
        ([np.array(BOXES, int), [0.9, 0.8], ["dog", "cat"]], ["dog", "cat"]),
        ([torch.tensor(BOXES, requires_grad=True), torch.ones(2), torch.tensor([7.0, 2.0])], ["7", "2"]),
        (
            [{"boxes": torch.tensor(BOXES), "scores": torch.ones(2), "labels": torch.tensor([7, 2])}],
            ["7", "2"],
        ),
        ([THEIRS], ["7", "2"]),
    ],
)
def test_any_detectors_boxes_are_taken(arguments, names):
    tracker = frcnn.Tracker()
    results = [tracker.update(*arguments), tracker.update([]), tracker.update(*arguments)]
    assert [(tracked.ids, tracked.names) for tracked in results] == [
        ([1, 2], names),
        ([], []),
        ([1, 2], names),
    ]


def test_another_detectors_boxes_can_be_drawn_cropped_and_picked():
    picture, tracker = np.zeros((100, 200, 3), np.uint8), frcnn.Tracker(lines=None, zones=None)
    tracked = tracker.update([[10, 20, 50, 80]], [0.9], ["car"])
    assert frcnn.draw(picture, tracked, captions=False).getbbox() == pytest.approx((10, 20, 50, 80), abs=1)
    assert [crop.size for crop in tracked.crops(picture)] == [(40, 60)]
    assert [len(tracked.of(name)) for name in ("car", "bus", ["car", "bus"])] == [1, 0, 1]
    assert len(tracker.update([]).of("car")) == 0


def test_a_change_of_size_is_warned_of_once_where_it_moves_a_line(caplog):
    tracker = frcnn.Tracker(lines=[(10, 0, 10, 50)])
    for width in (640, 640, 320, 640, 800):
        tracker.update(replace(found_at(), width=width, height=480))
    assert [message.split(";")[0] for message in caplog.messages] == [
        "the frames went from 640x480 to 320x480"
    ]


def test_a_box_without_area_gets_no_track():
    tracker = frcnn.Tracker()
    assert [tracker.update([[5, 5, 5, 9], box(100)]).ids for _ in range(2)] == [[None, 1]] * 2


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: frcnn.Tracker().update(None), "NoneType is neither"),
        (lambda: frcnn.Tracker().update("a.jpg"), "str is neither"),
        (lambda: frcnn.Tracker().update([found_at(box(1))]), "list is neither"),
        (lambda: frcnn.Tracker().update(np.ones((2, 6))), r"shapes are \[2, 6\]"),
        (lambda: frcnn.Tracker().update(BOXES, [0.9]), r"\[2, 4\], \[1\]"),
        (lambda: frcnn.Tracker().update([[50, 50, 10, 10]]), "x1 <= x2"),
        (lambda: frcnn.Tracker().update([[0, 0, np.nan, 10]]), "finite"),
        (lambda: frcnn.Tracker().update(BOXES, [14, 2], [0.9, 0.8]), "scores from 0 to 1"),
        (lambda: frcnn.Tracker(lines=DOWN_THE_MIDDLE), "a line is two different points"),
        (lambda: frcnn.Tracker(lines=[(1, 2, 1, 2)]), "a line is two different points"),
        (lambda: frcnn.Tracker(zones=[(0, 0, 5, 5, 9, 9)]), "around an area"),
        (lambda: frcnn.Tracker(threshold=50), "between 0 and 1"),
        (lambda: frcnn.Tracker(patience=1.5), "whole number"),
    ],
)
def test_a_mistake_is_explained(mistake, message):
    with pytest.raises(frcnn.FrcnnError, match=message):
        mistake()


@pytest.mark.parametrize(("line", "said"), [((0.5, 0, 0.5, 1), "fractions"), ((900, 0, 900, 480), "outside")])
def test_a_line_that_cannot_count_is_warned_of(line, said, caplog):
    crossings([100, 105], line=DOWN_THE_MIDDLE)
    assert not caplog.text
    frcnn.Tracker(lines=[line]).update(found_at())
    assert said in caplog.text


def test_nothing_is_kept_of_an_object_that_has_gone():
    tracker = frcnn.Tracker(lines=[DOWN_THE_MIDDLE], patience=0)

    def size_after(passes):
        for _ in range(passes):
            for x in (285, 295, 305, 315, None, None, None, None):
                tracked = tracker.update(found_at(*(box(x, y, 14) for y in range(110, 390, 14) if x)))
        return tracked.lines[0].counts["car"]["in"], len(pickle.dumps(tracker))

    (_, early), (crossed, late) = size_after(2), size_after(8)
    assert (crossed, late) == (10 * 20, early)
