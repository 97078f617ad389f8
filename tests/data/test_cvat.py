"""CVAT's groups, holes and videos."""

import numpy as np
import pytest

import frcnn
from layouts import contents, write_files


def square(label, x1, y1, x2, y2, more=""):
    return f'<polygon label="{label}" points="{x1},{y1};{x2},{y1};{x2},{y2};{x1},{y2}" {more}/>'


def read_image(root, *shapes):
    text = f'<annotations><image name="a.jpg" width="100" height="80">{"".join(shapes)}</image></annotations>'
    return frcnn.read_dataset(write_files(root, {"a.jpg": None, "annotations.xml": text}))


def test_shapes_with_one_label_and_one_group_are_one_object(tmp_path):
    (image,) = read_image(
        tmp_path,
        square("cat", 0, 0, 10, 10, 'group_id="1"'),
        square("cat", 30, 0, 40, 20, 'group_id="1"'),
        square("hat", 0, 30, 10, 40, 'group_id="1"'),
        square("hat", 20, 30, 30, 40, 'group_id="0"'),
        square("hat", 40, 30, 50, 40, 'group_id="0"'),
    )
    assert image.names == ["cat", "hat", "hat", "hat"]
    assert (image.boxes[0].tolist(), image.masks[0].sum()) == ([0, 0, 40, 20], 100 + 200)


@pytest.mark.parametrize(
    ("hole", "box", "area"),
    [
        (square("background", 20, 20, 30, 30, 'z_order="1"'), [10, 10, 50, 50], 1500),
        (square("Background", 20, 20, 30, 30), [10, 10, 50, 50], 1500),
        ('<box label="background" xtl="40" ytl="0" xbr="90" ybr="70" z_order="2"/>', [10, 10, 40, 50], 1200),
        (square("background", 20, 20, 30, 30, 'z_order="-1"'), [10, 10, 50, 50], 1600),
        (square("background", 0, 0, 100, 80), [10, 10, 50, 50], 1600),
    ],
)
def test_a_background_shape_cuts_what_lies_below_it(hole, box, area, tmp_path):
    dataset = read_image(tmp_path, square("cat", 10, 10, 50, 50), hole)
    assert (dataset.classes, dataset[0].boxes.tolist(), dataset[0].masks.sum()) == (("cat",), [box], area)
    assert ["above no other" in warning for warning in dataset.warnings] == [True] * (area == 1600)


def test_background_is_a_class_among_boxes(tmp_path):
    box = '<box label="background" xtl="1" ytl="2" xbr="30" ybr="40"/>'
    assert contents(read_image(tmp_path, box)) == {"a": [("background", 1, 2, 30, 40)]}


def task(size, number=1, more=""):
    names = f"<id>{number}</id><name>clip{number}</name>"
    return f"<task>{names}<size>{size}</size><mode>interpolation</mode>{more}</task>"


def track(*frames, number=1):
    """Each box begins at ten times its task's number, and is as far down as its frame's."""
    boxes = "".join(f'<box frame="{n}" xtl="{10 * number}" ytl="{n}" xbr="50" ybr="60"/>' for n in frames)
    return f'<track label="car" task_id="{number}">{boxes}</track>'


def read_video(root, meta, body, images):
    files = {"annotations.xml": f"<annotations><meta>{meta}</meta>{body}</annotations>"}
    dataset = frcnn.read_dataset(write_files(root, files | dict.fromkeys(images)))
    corners = {i.path.relative_to(root).with_suffix("").as_posix(): i.boxes[:, :2].tolist() for i in dataset}
    return corners, dataset.warnings


@pytest.mark.parametrize(
    ("pattern", "first"),
    [("frame_{:06d}", 0), ("frame_{:06d}", 1), ("out/{}", 0), ("out/img{:04d}", 1), ("clip 2 ({})", 9)],
)
def test_frames_are_found_however_they_were_cut(pattern, first, tmp_path):
    names = [pattern.format(first + number) for number in range(3)]
    corners, warnings = read_video(tmp_path, task(3), track(1, 2), [f"{name}.jpg" for name in names])
    assert corners == dict(zip(names, [[], [[10, 1]], [[10, 2]]], strict=True))
    assert ["was taken for frame 0" in warning for warning in warnings] == [True] * (
        names[0] != "frame_000000"
    )


def test_a_task_may_hold_some_of_the_frames_that_were_cut(tmp_path):
    meta = task(2, more="<start_frame>2</start_frame><frame_filter>step=3</frame_filter>")
    corners, _ = read_video(tmp_path, meta, track(2, 5), [f"{number}.jpg" for number in range(1, 8)])
    assert corners == {"3": [[10, 2]], "6": [[10, 5]]}


def test_frames_cut_at_another_rate_get_no_boxes(tmp_path):
    corners, (warning,) = read_video(tmp_path, task(9), track(1, 2), ["1.jpg", "2.jpg", "3.jpg"])
    assert corners.keys().isdisjoint("123")
    assert "not clear which images are the 9 frames of clip1" in warning


def test_a_frame_that_a_track_skips_is_no_background(tmp_path):
    corners, _ = read_video(tmp_path, task(4), track(1, 3), [])
    assert corners == {"frame_000000": [], "frame_000001": [[10, 1]], "frame_000003": [[10, 3]]}


def test_the_format_for_images_finds_a_videos_frames_too(tmp_path):
    body = '<image name="frame_000001"><box label="car" xtl="1" ytl="2" xbr="9" ybr="9"/></image>'
    assert read_video(tmp_path, task(2), body, ["1.jpg", "2.jpg"])[0] == {"1": [], "2": [[1, 2]]}


@pytest.mark.parametrize(
    ("frame", "names"),
    [
        (3, [f"images/frame_{number:06d}" for number in range(4)]),
        (3, ["clip1/1", "clip1/2", "clip2/1", "clip2/2"]),
        (1, [f"{clip}/frame_{number:06d}" for clip in ("clip1", "clip2") for number in range(2)]),
        (1, ["clip1_001", "clip1_002", "clip2_001", "clip2_002"]),
    ],
)
def test_a_projects_frames_count_on_or_start_again(frame, names, tmp_path):
    meta = f"<project><tasks>{task(2, 1)}{task(2, 2)}</tasks></project>"
    corners, _ = read_video(tmp_path, meta, track(0) + track(frame, number=2), [f"{n}.png" for n in names])
    assert corners == dict(zip(names, [[[10, 0]], [], [], [[20, frame]]], strict=True))


def test_two_tasks_never_share_a_frame(tmp_path):
    meta = f"<project><tasks>{task(1, 1)}{task(1, 2)}</tasks></project>"
    corners, warnings = read_video(tmp_path, meta, track(0) + track(0, number=2), ["frame_000000.png"])
    assert np.array_equal(list(corners.values()), [[[10, 0]], [[20, 0]]])
    assert ("frame_000000" in corners, len(warnings)) == (False, 2)


def test_a_subset_does_not_take_the_frames_of_another(tmp_path):
    tasks = task(1, 1, "<subset>day</subset>") + task(1, 2, "<subset>night</subset>")
    body = track(0) + track(0, number=2)
    corners, _ = read_video(
        tmp_path, f"<project><tasks>{tasks}</tasks></project>", body, ["night/frame_000000.png"]
    )
    assert corners == {"day/frame_000000": [[10, 0]], "night/frame_000000": [[20, 0]]}


def test_a_long_empty_start_is_not_labelled(tmp_path):
    read_video(tmp_path, task(8), track(5, 6), [])
    assert [s.labelled for s in frcnn.read_dataset(tmp_path).samples] == [False] * 5 + [True] * 3


def test_points_make_no_backgrounds_and_what_every_frame_repeats_is_said_once(tmp_path):
    points = "".join(f'<points frame="{n}" points="1,2"/>' for n in range(9))
    corners, _ = read_video(tmp_path, task(9), f'<track label="tip">{points}</track>{track(0, 1, 2)}', [])
    assert list(corners) == ["frame_000000", "frame_000001", "frame_000002"]
    shapes, frames, video, _, images, _ = (problem.message for problem in frcnn.check_dataset(tmp_path))
    assert "cut it into frames" in video
    assert shapes.endswith("a point encloses no area; it was left out, like 8 more")
    assert frames.endswith("frame_000003.png with an area; its image was left out, like 5 more")
    assert images.endswith("frame_000000.png does not exist; it was left out, like 2 more")


def test_a_cuboid_gets_the_box_around_both_its_faces(tmp_path):
    front = 'xtl1="10" ytl1="20" xbl1="10" ybl1="60" xtr1="40" ytr1="20" xbr1="40" ybr1="60"'
    back = 'xtl2="50" ytl2="15" xbl2="50" ybl2="55" xtr2="20" ytr2="15" xbr2="20" ybr2="55"'
    dataset = read_image(tmp_path, f'<cuboid label="van" {front} {back}/>')
    assert contents(dataset) == {"a": [("van", 10, 15, 50, 60)]}
