"""Tracks, counts, tables and crops from the command line, on generated clips."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import frcnn
from clips import BLUE, GREEN, RED, SIDE, ColourBackend, colour_detector, frames_of, picture_of, write_clip
from frcnn.cli.options import ModelOptions
from frcnn.structures.shapes import Polygons

LINE = ("--line", "96,0,96,128")
ACROSS = range(12, 184, 4)
SCENES = {
    "crossing paths": (
        [picture_of((RED, x, x * 0.6), (RED, 192 - x, x * 0.6), (GREEN, x, 120 - x * 0.6)) for x in ACROSS],
        {"red": {"in": 1, "out": 1}, "green": {"in": 1, "out": 0}},
        "2 red, 1 green",
    ),
    "an occlusion on the line": (
        [picture_of((RED, x, 30), (BLUE, 192 - x, 90), wall=(72, 120)) for x in ACROSS],
        {"red": {"in": 1, "out": 0}, "blue": {"in": 0, "out": 1}},
        "1 blue, 1 red",
    ),
    "jitter on the line": (
        [picture_of((RED, x, 60)) for x in [*range(40, 96, 4), *[99, 93] * 10, *range(100, 150, 4)]],
        {"red": {"in": 1, "out": 0}},
        "1 red",
    ),
}


@pytest.fixture(autouse=True)
def colours(tmp_path, monkeypatch):
    monkeypatch.setattr(ModelOptions, "load", lambda _: colour_detector())
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def clip():
    """A red square that goes right, and a green one that appears in the second frame and stands."""
    pictures = [picture_of((RED, 78 + 6 * n, 30), *[(GREEN, 40, 90, 240)][:n]) for n in range(7)]
    return write_clip(Path("clip.mp4"), pictures)


def json_lines(done):
    assert done.status == 0, done.err
    return list(map(json.loads, done.out.splitlines()))


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("scene", SCENES)
def test_counts_are_exact(scene, every, cli):
    pictures, counts, distinct = SCENES[scene]
    done = cli("detect", write_clip(Path("a.mp4"), pictures), *LINE, "--every", every, "--json")
    assert json_lines(done)[-1]["counts"] == {"lines": [counts], "zones": []}
    assert f"Distinct objects in a.mp4: {distinct}\n" in done.err


@pytest.mark.parametrize("name", ["clip.mp4", "pages.tif", "frames"])
def test_an_object_of_other_colours_in_a_hidden_ones_place_is_another(name, cli):
    red = picture_of((RED, 50, 60))
    orange = np.maximum(red, picture_of((GREEN, 50, 60, 100)))  # which the detector also calls red
    pictures = [red] * 3 + [picture_of()] * 3 + [orange] * 5
    images = list(map(Image.fromarray, pictures))
    if name == "clip.mp4":
        write_clip(Path(name), pictures)
    elif name == "pages.tif":
        images[0].save(name, save_all=True, append_images=images[1:])
    else:
        Path(name).mkdir()
        for number, image in enumerate(images):
            image.save(f"{name}/{number:02}.png")
    assert json_lines(cli("detect", name, "--track", "--json"))[-1]["detections"][0]["id"] == 2


def test_totals_are_doubted_when_objects_jump_from_frame_to_frame(cli):
    jumping = write_clip(
        Path("a.mp4"), [picture_of((RED, 20 + 50 * (n % 4), 25 + 70 * (n // 4))) for n in range(8)]
    )
    assert "7 of 7 boxes in a.mp4 could not be followed" in " ".join(cli("detect", jumping).err.split())


def test_each_line_and_zone_has_its_own_counts_and_a_total(clip, cli):
    places = [
        *LINE,
        "--line",
        "110,128,110,0",
        "--zone",
        "80,0,100,0,100,128,80,128",
        "--zone",
        "0,0,0,128,90,128",
    ]
    lines = json_lines(cli("detect", clip, *places, "--json"))
    assert [[one["id"] for one in line["detections"]] for line in lines[:3]] == [[1], [1, None], [1, 2]]
    assert [line["counts"]["zones"][0] for line in lines] == [{}, *[{"red": 1}] * 3, {}, {}, {}]
    assert lines[-1]["counts"] == {
        "lines": [{"red": {"in": 1, "out": 0}}, {"red": {"in": 0, "out": 1}}],
        "zones": [{}, {"green": 1}],
    }
    assert cli("detect", clip, *places).out.splitlines()[-6:] == [
        "clip.mp4 at 0.24 s: 1 red (#1), 1 green (#2)",
        "Distinct objects in clip.mp4: 1 green, 1 red",
        "  line 1, in: 1 red; out: none",
        "  line 2, in: none; out: 1 red",
        "  zone 1, most at once: 1 red; at the end: none",
        "  zone 2, most at once: 1 green; at the end: 1 green",
    ]


def test_without_tracking_the_results_are_plain_and_each_video_still_gets_its_total(clip, cli):
    done = cli("detect", clip, write_clip(Path("b.mp4"), [picture_of()]), "--json")
    assert not any(key in done.out for key in ('"id"', '"counts"'))
    assert done.err == "Distinct objects in clip.mp4: 1 green, 1 red\nDistinct objects in b.mp4: none\n"


def test_python_counts_as_the_command_does(clip, cli):
    results = colour_detector().detect_video(clip, track=frcnn.Tracker(lines=[(96, 0, 96, 128)]))
    assert [found.to_dict() for found in results] == json_lines(cli("detect", clip, *LINE, "--json"))
    assert [found.ids for found in colour_detector().detect_video(clip, track=True)][-1] == [1, 2]


@pytest.mark.parametrize("options", [[], ["--track"]])
def test_boxes_stay_on_their_objects_between_the_frames_that_are_looked_at(options, cli):
    xs = range(20, 92, 4)  # whose last two frames come after the last that is looked at
    video = write_clip(Path("a.mp4"), [picture_of((BLUE, x, 100)) for x in xs])
    assert cli("detect", video, "--every", 5, "--out", "drawn.mp4", *options).status == 0
    for x, pixels in zip(xs, frames_of("drawn.mp4"), strict=True):
        painted = np.flatnonzero(pixels[104].max(axis=1) > 100)
        assert (painted[0], painted[-1]) == pytest.approx((x - SIDE / 2, x + SIDE / 2), abs=2)


def test_lines_zones_and_counts_are_drawn():
    tracker, black = (
        frcnn.Tracker(lines=[(96, 0, 96, 128)], zones=[(120, 80, 180, 80, 150, 120)]),
        picture_of(),
    )
    frames = [tracker.update(colour_detector().detect(picture_of((RED, x, 100)))) for x in (85, 92, 99)]
    before, still, after = (np.asarray(frcnn.draw(black, found[:0])) for found in frames)
    assert (after[110, 96].tolist(), after[80, 170].tolist(), after[95, 150].tolist()) == (
        [255] * 3,
        [255] * 3,
        [36] * 3,
    )
    assert np.array_equal(before, still)
    assert not np.array_equal(still[:20], after[:20])


def test_tracks_are_written_in_motchallenges_format(clip, cli):
    assert cli("detect", clip, "--format", "mot", "--out", "tracks").status == 0
    rows = np.loadtxt("tracks/clip.txt", delimiter=",")
    assert rows[:, :2].tolist() == [[1, 1], [2, 1], *([frame, id] for frame in range(3, 8) for id in (1, 2))]
    assert rows[0].tolist() == pytest.approx([1, 1, 71, 23, 16, 16, 1, -1, -1, -1], abs=0.02)
    printed = cli("detect", clip, "--format", "mot", "--out", "drawn.mp4")
    assert (printed.out, len(frames_of("drawn.mp4"))) == (Path("tracks/clip.txt").read_text(), 7)
    assert cli("detect", clip, "--format", "mot", "--out", "tracks").status == 0  # over its own file


def test_a_videos_table_has_scores_frames_times_and_ids(clip, cli, monkeypatch):
    monkeypatch.setattr(ColourBackend, "classes", ("red", "=1+1", "blue"))
    assert cli("detect", clip, "--format", "CSV", "--track", "--out", "table.csv").status == 0
    rows = list(csv.DictReader(Path("table.csv").read_text().splitlines()))
    assert [
        [row[key] for key in ("filename", "class", "xmin", "frame", "time", "id")] for row in rows[1:3]
    ] == [
        ["clip.mp4", "red", "76.0", "1", "0.04", "1"],
        ["clip.mp4", "'=1+1", "32.0", "1", "0.04", ""],
    ]
    assert (len(rows), float(rows[2]["score"])) == (13, pytest.approx(240 / 255, abs=0.02))
    again = cli("detect", clip, "--format", "csv", "--out", "table.csv")
    assert "kept as table.csv.~1~" in again.err
    assert Path("table.csv").read_text() == cli("detect", clip, "--format", "csv").out


@pytest.mark.parametrize("squares", [[(RED, 50, 50)], []])
def test_the_table_of_images_has_scores(squares, cli):
    Image.fromarray(picture_of(*squares)).save("a.png")
    cli("detect", "a.png", "--format", "csv", "--out", "table.csv")
    for text in (Path("table.csv").read_text(), cli("detect", "a.png", "--format", "csv").out):
        table = csv.DictReader(text.splitlines())
        assert "score" in table.fieldnames
        assert [float(row["score"]) for row in table if row["class"]] == [1] * len(squares)


def rows_of(text):
    return list(csv.DictReader(text.splitlines()))


def write_photos():
    photos = {"in/a": [(RED, 20, 20), (GREEN, 160, 30, 200)], "in/b": [], "in/more/c": [(RED, 70, 100)]}
    Path("in/more").mkdir(parents=True)
    for name, squares in photos.items():
        Image.fromarray(picture_of(*squares)).save(f"{name}.png")


def test_every_table_has_the_same_columns_and_a_row_for_an_empty_photo(cli):
    write_photos()
    printed = cli("detect", "in", "--format", "csv").out
    assert "warning" not in cli("detect", "in", "--format", "csv", "--out", "table.csv").err
    cli("detect", "in", "--format", "csv", "--out", "labels")
    assert Path("table.csv").read_text() == printed
    records = colour_detector().detect("in/a.png").to_records()
    for rows in map(rows_of, (printed, Path("labels/annotations.csv").read_text())):
        assert list(rows[0]) == list(records[0])
        assert [(Path(row["filename"]).stem, row["class"], row["area"]) for row in rows] == [
            ("a", "red", "256.0"),
            ("a", "green", "256.0"),
            ("b", "", ""),
            ("c", "red", "256.0"),
        ]
    assert [image.counts() for image in frcnn.read_dataset("labels")] == [
        {"red": 1, "green": 1},
        {},
        {"red": 1},
    ]


def test_a_row_names_its_zones_and_each_folder_gets_a_total(cli):
    write_photos()
    zones = "--zone", "0,0,96,0,96,128,0,128", "--zone", "0,0,40,0,40,40,0,40"
    done = cli("detect", "in", *zones, "--format", "csv")
    assert [row["zone"] for row in rows_of(done.out)] == ["1 2", "", "", "1"]
    assert done.err.endswith("2 red, 1 green\n  zone 1: 2 red\n  zone 2: 1 red\n")
    assert cli("detect", "in").out.splitlines()[-3:] == [
        "Total in in (2 images, 1 with nothing found): 1 green, 1 red",
        "Total in in/more (1 image): 1 red",
        "Total in all folders (3 images, 1 with nothing found): 2 red, 1 green",
    ]
    assert "Total" not in cli("detect", "in/a.png").out


def test_an_area_is_the_masks_where_there_is_one():
    boxes = np.array([[10, 10, 30, 20], [0, 0, 5, 3]])
    shapes = Polygons.of([10, 10, 30, 10, 30, 15, 20, 15, 20, 20, 10, 20]), None
    found = frcnn.Detections(boxes, np.ones(2), np.zeros(2, int), ("a",), 40, 40, shapes=shapes)
    assert found.areas.tolist() == [row["area"] for row in found.to_records()] == [20 * 5 + 10 * 5, 15]
    assert found[:0].areas.shape == (0,)


# The zone spans the columns 62 to 130, and the line is at 96. Each square is at the n-th x in frame n.
VISITS = {
    "a walk": (range(40, 160, 4), [(6, "enter"), (15, "in"), (23, "exit")]),
    "jitter on the edge": ([*range(48, 64, 4), *[64, 60] * 6, 64, 68], [(4, "enter")]),
    "hidden for a moment": ([80] * 5 + [None] * 10 + [80] * 5, [(0, "enter")]),
    "gone for good": ([80] * 5 + [None] * 50, [(0, "enter"), (5, "exit")]),
    "gone just before the end": ([80] * 5 + [None] * 5, [(0, "enter"), (5, "exit")]),
    "out and back": ([68, 64, 60, 56, 52, 52, 56, 60, 64], [(0, "enter"), (2, "exit"), (8, "enter")]),
    "nothing": ([None] * 3, []),
}
PLACES = ("--line", "98,0,98,128", "--zone", "62,0,130,0,130,128,62,128")


@pytest.mark.parametrize("visit", VISITS)
def test_events_say_when_each_object_came_and_went(visit, cli):
    xs, expected = VISITS[visit]
    video = write_clip(Path("a.mp4"), [picture_of((RED, x, 60)) if x else picture_of() for x in xs])
    assert cli("detect", video, *PLACES, "--events", "events.csv").status == 0
    assert Path("events.csv").read_text().splitlines() == [
        "frame,time,id,class,place,event",
        *(f"{n},{n / 25},1,red,{'line' if event == 'in' else 'zone'} 1,{event}" for n, event in expected),
    ]


def test_events_stay_in_order_while_an_exit_is_in_doubt_and_need_no_video(cli):
    for n in range(12):
        squares = [(GREEN, 120 - 4 * n, 100), *[(RED, 80, 30, 240)] * (n < 3)]
        Image.fromarray(picture_of(*squares)).save(f"f{n}.png")
    for _ in range(2):  # the second time over its own file
        assert cli("detect", ".", *PLACES, "--events", "events.csv").status == 0
    assert Path("events.csv").read_text().splitlines()[1:] == [
        "0,,1,green,zone 1,enter",
        "0,,2,red,zone 1,enter",
        "3,,2,red,zone 1,exit",
        "6,,1,green,line 1,out",
    ]


@pytest.mark.parametrize("name", ["pi.h264", "PI.264"])
def test_a_bare_stream_of_frames_is_a_video(name, cli):
    write_clip(Path("a.h264"), [picture_of((RED, 40 + 4 * n, 30)) for n in range(4)]).rename(name)
    done = cli("detect", ".", "--json", "--out", "drawn")
    assert [(line["time"], line["detections"][0]["box"][0]) for line in json_lines(done)] == [
        (n / 25, 32 + 4 * n) for n in range(4)
    ]
    assert "warning" not in done.err
    assert len(frames_of(next(Path("drawn").glob("*.mp4")))) == 4


def test_a_guessed_frame_rate_is_said(cli):
    Image.fromarray(picture_of((RED, 50, 50))).save("a.jpg")
    Path("pi.mjpeg").write_bytes(Path("a.jpg").read_bytes() * 3)
    done = cli("detect", "pi.mjpeg", "--json")
    assert (len(json_lines(done)), "assume 25 frames a second" in done.err) == (3, True)


def test_a_folder_of_frames_is_tracked_in_the_order_of_their_numbers(cli):
    for folder in ("day", "night"):
        Path("frames", folder).mkdir(parents=True)
        for n in range(7, 13):
            Image.fromarray(picture_of((RED, 40 + 6 * n, 30))).save(f"frames/{folder}/f{n}.png")
    done = cli("detect", "frames", *LINE, "--format", "mot", "--out", "tracks")
    assert done.out.count("line 1, in: 1 red; out: none") == 2
    rows = np.loadtxt("tracks/night.txt", delimiter=",")
    assert rows[:, :3].tolist() == [[n + 1, 1, 75 + 6 * n] for n in range(6)]


def test_unrelated_photos_each_get_their_own_counts_in_a_zone(cli):
    photos = [[(RED, 20, 20)], [(RED, 70, 100), (GREEN, 30, 70), (RED, 160, 30)], [(BLUE, 70, 20)]]
    for number, squares in enumerate(photos):
        Image.fromarray(picture_of(*squares)).save(f"{number}.png")
    left_half = ("--zone", "0,0,96,0,96,128,0,128")
    lines = json_lines(cli("detect", ".", *left_half, "--json"))
    assert [line["counts"]["zones"] for line in lines] == [
        [{"red": 1}],
        [{"red": 1, "green": 1}],
        [{"blue": 1}],
    ]
    assert "id" not in lines[0]["detections"][0]
    done = cli("detect", ".", *left_half, "--out", "drawn")
    assert "1.png: 2 red, 1 green\n  zone 1: 1 green, 1 red\n" in done.out
    assert "zone 1: 1 green, 1 red" in cli("detect", "1.png", *left_half, "--format", "csv").err
    assert "zone 1: 1 green, 1 red" in cli("detect", "1.png", *left_half, "--format=coco", "--out=labels").out
    assert "Distinct" not in done.out + done.err


@pytest.mark.parametrize("pick", [lambda found: found.of("red"), lambda found: found[found.labels == RED]])
def test_a_class_that_was_filtered_out_is_not_counted_by_its_weak_boxes(pick):
    """A red square stops short of the line, and a faint green one takes its place and crosses."""
    detector, tracker = colour_detector(), frcnn.Tracker(lines=[(96, 0, 96, 128)])
    for x in range(60, 140, 4):
        square = (RED, x, 30) if x < 76 else (GREEN, x, 30, 100)
        tracked = tracker.update(pick(detector.detect(picture_of(square))))
    assert tracked.seen == {"red": 1}
    assert tracked.lines[0].counts == {}


def test_the_weak_boxes_of_a_picked_class_still_carry_its_tracks():
    detector, tracker = colour_detector(), frcnn.Tracker(lines=[(96, 0, 96, 128)])
    for x in range(60, 140, 4):
        found = detector.detect(picture_of((RED, x, 30, 255 if x < 76 else 100)))
        tracked = tracker.update(found.of("red"))
    assert tracked.lines[0].counts == {"red": {"in": 1, "out": 0}}
    assert found.near_miss.name == "red"
    assert found.of("green").near_miss is None


def test_every_thins_a_folder_of_frames_only_when_it_is_tracked(cli):
    for n in range(5):
        Image.fromarray(picture_of((RED, 40 + 3 * n, 30))).save(f"f{n}.png")
    lines = json_lines(cli("detect", ".", "--track", "--every", 2, "--json"))
    assert [line["image"] for line in lines] == ["f0.png", "f2.png", "f4.png"]
    assert "every image is read" in cli("detect", ".", "--every", 2).err


def test_repeated_options_add_up(cli):
    Image.fromarray(picture_of((RED, 50, 50, 200), (GREEN, 100, 50, 102), (BLUE, 150, 50))).save("a.png")
    options = "--threshold green=0.3 --threshold red=0.9 --classes green --classes red"
    assert cli("detect", "a.png", *options.split()).out.startswith("a.png: 1 green\n")


def test_a_tables_name_without_its_format_is_warned_of(clip, cli):
    assert "use --format csv" in cli("detect", clip, "--out", "tracks.csv").err


def test_crops_lie_in_a_folder_for_each_class_and_no_two_share_a_name(clip, cli):
    for name in ("a.png", "a.bmp"):
        Image.fromarray(picture_of((RED, 50, 50), (BLUE, 100, 50, 200))).save(name)
    cli("detect", "a.png", "a.bmp", "--crops", "crops")
    cli("detect", clip, "--track", "--every", 6, "--classes", "red", "--crops", "crops")
    crops = {path.relative_to("crops").as_posix(): Image.open(path) for path in Path("crops").glob("*/*")}
    assert sorted(crops) == [
        *("blue/a-2.jpg", "blue/a~2-2.jpg", "red/a-1.jpg", "red/a~2-1.jpg"),
        *("red/clip-frame000000-1-id1.jpg", "red/clip-frame000006-1-id1.jpg"),
    ]
    for name, crop in crops.items():
        assert (crop.size, np.argmax(crop.getpixel((8, 8)))) == ((SIDE, SIDE), RED if "red" in name else BLUE)
    assert "1 crop(s) of an earlier run" in cli("detect", "a.png", "--crops", "crops", "--threshold", 0.9).err


def test_crops_replace_no_file_of_the_users_and_stay_in_their_folder(cli, monkeypatch):
    monkeypatch.setattr(ColourBackend, "classes", ("../up", "green", "blue"))
    Image.fromarray(picture_of((RED, 50, 50))).save("a.png")
    assert cli("detect", "a.png", "--crops", "crops").status == 0
    (crop,) = Path().rglob("*.jpg")
    assert crop.parent.parent == Path("crops")
    assert "is an input" in cli("detect", "a.png", crop, "--crops", "crops").err
    crop.write_text("mine")
    done = cli("detect", "a.png", "--crops", "crops")
    assert (done.status, done.out, crop.read_text()) == (1, "", "mine")


@pytest.mark.parametrize(
    ("threshold", "said"),
    [
        ("0.3", "1 red, 1 green"),
        ("best", "1 green"),
        ("red=0.7, green=0.6", "1 red"),
        ("0.3,red=0.9", "1 green"),
        ("Best, red=0.7", "1 red, 1 green"),
        ("0.9", "nothing found; the nearest was red at 78%, which a lower --threshold would show"),
    ],
)
def test_a_threshold_is_a_number_or_the_best_or_a_list(threshold, said, cli):
    Image.fromarray(picture_of((RED, 50, 50, 200), (GREEN, 100, 50, 102))).save("a.png")
    assert cli("detect", "a.png", "--threshold", threshold).out.splitlines()[0] == f"a.png: {said}"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--line 1,2,3", "a line is two different points"),
        ("--line a,b,c,d", "a line is two different points"),
        ("--line 0,0,inf,9", "a line is two different points"),
        ("--zone 0,0,50,50", "three or more corners"),
        ("--format yolo --out x", "clip.mp4 has several frames"),
        ("--format tsv --out x", "there is no format 'tsv'"),
        ("--format mot --out x.csv", "written as a .txt file"),
        ("--format csv --json", "would both print"),
        ("--format csv --out x --class-map x.json", "apply only to"),
        ("--events x.csv", "needs a --line or a --zone"),
        ("--line 0,0,9,9 --events clip.mp4", "is an input"),
        ("--line 0,0,9,9 --events x/detections.csv --format csv --out x", "would both be written"),
        ("--threshold high", "must be a number, best"),
        ("--threshold pink=0.3", "no class 'pink'"),
        ("--crops clip.mp4", "where a folder is needed"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(options, message, clip, cli):
    done = cli("detect", clip, *options.split())
    assert (done.status, done.out, list(Path().iterdir())) == (1, "", [clip])
    assert message in done.err
