"""Whatever `frcnn detect` writes, `evaluate` reads."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

import frcnn
from clips import HEIGHT, SIDE, WIDTH, ColourBackend, colour_detector, picture_of, write_clip
from frcnn.api.detections import SUFFIXES
from frcnn.cli.options import ModelOptions
from frcnn.data.tables import csv_text
from frcnn.evaluation.results import NameResolver
from frcnn.evaluation.submissions import read_results
from frcnn.structures.shapes import Polygons
from layouts import write_files

CELLS = [(x, y) for x in (30, 90, 150) for y in (30, 90)]
# Each is a colour and a brightness, which is its score, by its place.
SCENES = st.dictionaries(
    st.sampled_from(CELLS), st.tuples(st.integers(0, 2), st.integers(150, 255)), max_size=3
)
NAMES = st.lists(
    st.sampled_from(["cat", "traffic light", "a,b", "=1+1", "7", "é/ü", "true"]),
    min_size=3,
    max_size=3,
    unique=True,
)
STEMS = st.lists(
    st.sampled_from(["a", "b c", "007", "-1", "x.y", "é,1"]), min_size=3, max_size=3, unique=True
)
OUTPUTS = [
    *(f"--format {name} --out out" for name in SUFFIXES),
    *("--format csv --out out.csv", "--format coco --out out.json", "--format cvat --out out.xml"),
    *("--json", "--json --track", "--format csv", "--format csv --track"),
    "--format csv --zone 0,0,99,0,99,99 --out out",
]
seeded = settings(max_examples=5, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def detect(cli, monkeypatch, tmp_path_factory):
    """Runs the command in a new folder, on what `write_source` puts there. Gives the place of its results."""
    monkeypatch.setattr(ModelOptions, "load", lambda _: colour_detector())

    def run(classes, write_source, options):
        monkeypatch.setattr(ColourBackend, "classes", tuple(classes))
        monkeypatch.chdir(tmp_path_factory.mktemp("trip"))
        done = cli("detect", write_source(), *options)
        assert done.status == 0, done.err
        Path("printed").write_text(done.out)
        return Path(options[options.index("--out") + 1] if "--out" in options else "printed")

    return run


def picture(scene):
    return picture_of(*((colour, x, y, brightness) for (x, y), (colour, brightness) in scene.items()))


def write_truth(paths, classes):
    """It has the classes in another order than the detector, and ids that are not the images' places."""
    images = [
        {"id": 50 - n, "file_name": path, "width": WIDTH, "height": HEIGHT} for n, path in enumerate(paths)
    ]
    categories = [{"id": 9 - n, "name": name} for n, name in enumerate(reversed(classes))]
    write_files(Path(), {"truth.json": {"images": images, "categories": categories, "annotations": []}})


def assert_reads_as(results, paths, scenes, classes, *, has_scores=True, class_map=None):
    truth = frcnn.read_dataset("truth.json")
    found = sorted(
        (
            truth.samples[row["image"]].path.name,
            *row["box"].round(1),
            truth.classes[row["label"]],
            row["score"],
        )
        for row in read_results(results, NameResolver(truth, class_map))
    )
    half = SIDE / 2
    expected = sorted(
        (Path(path).name, x - half, y - half, x + half, y + half, classes[colour], brightness / 255)
        for path, scene in zip(paths, scenes, strict=True)
        for (x, y), (colour, brightness) in scene.items()
    )
    assert [row[:-1] for row in found] == [row[:-1] for row in expected]
    scores = [row[-1] if has_scores else 1 for row in expected]
    assert [row[-1] for row in found] == pytest.approx(scores, abs=0.02)


@pytest.mark.parametrize("output", OUTPUTS)
@seeded
@given(scenes=st.lists(SCENES, min_size=3, max_size=3), classes=NAMES, stems=STEMS)
def test_the_detections_in_photos_come_back(output, detect, scenes, classes, stems):
    options = output.split()
    # Two benchmarks have their own classes, and one has its own names for images.
    if "visdrone" in output:
        classes = ["van", "bus", "car"]
    if "caltech" in output:
        classes = ["person", "bus", "car"]
        stems = [f"set06_V001_I{n:05}" for n in (0, 29, 30)]
        scenes = [{cell: (0, light) for cell, (_, light) in scene.items()} for scene in scenes]
    if "-results" in output:
        options += ["--benchmark", "truth.json"]
    paths = [f"photos/{stem}.png" for stem in stems]

    def write_source():
        Path("photos").mkdir()
        for path, scene in zip(paths, scenes, strict=True):
            Image.fromarray(picture(scene)).save(path)
        write_truth(paths, classes)
        return "photos"

    results = detect(classes, write_source, options)
    assert_reads_as(results, paths, scenes, classes, has_scores=not {"yolo", "dota"} & set(output.split()))


@pytest.mark.parametrize("output", ["--json", "--format csv --track --out out", "--format mot --out out"])
@seeded
@given(
    scene=SCENES,
    length=st.integers(1, 4),
    pattern=st.sampled_from(["clip/img1/{:06}.jpg", "clip/frame_{}.png", "all/clip_{:03}.jpg"]),
    first=st.integers(0, 1),
)
def test_the_detections_in_a_video_come_back(output, detect, scene, length, pattern, first):
    scenes = [{(x + 2 * n, y): (0, light) for (x, y), (_, light) in scene.items()} for n in range(length)]
    classes = ["cat", "b", "c"]
    paths = [pattern.format(first + n) for n in range(length)]

    def write_source():
        write_truth([pattern.replace("clip", "other").format(1), *paths], classes)
        return write_clip(Path("clip.mp4"), map(picture, scenes))

    results = detect(classes, write_source, output.split())
    assert_reads_as(results, paths, scenes, classes, class_map={"object": "cat"})


@pytest.mark.parametrize("output", ["--json", "--format csv"])
@pytest.mark.parametrize("first_page", [{}, {(90, 90): (1, 200)}])
def test_only_the_first_page_of_a_tiff_is_scored(output, first_page, detect, caplog):
    def write_source():
        first, second = (Image.fromarray(picture(scene)) for scene in (first_page, {(30, 30): (0, 255)}))
        first.save("scan.tif", save_all=True, append_images=[second])
        write_truth(["scan.tif"], "abc")
        return "scan.tif"

    assert_reads_as(detect("abc", write_source, output.split()), ["scan.tif"], [first_page], "abc")
    assert "only the first was scored" in caplog.text


def test_records_come_back_as_csv_and_as_json(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scene = {(30, 30): (0, 255), (90, 30): (2, 200)}
    Image.fromarray(picture(scene)).save("a.png")
    write_truth(["a.png"], ColourBackend.classes)
    records = colour_detector().detect("a.png").to_records()
    write_files(Path(), {"a.json": records, "a.csv": csv_text(records[0], map(dict.values, records))})
    for name in ("a.json", "a.csv"):
        assert_reads_as(Path(name), ["a.png"], [scene], ColourBackend.classes)


@pytest.mark.parametrize("target", ["coco", "yolo", "labelme", "cvat", "labelstudio"])
def test_the_masks_of_prelabels_come_back(target, tmp_path):
    outline = [10, 10, 50, 10, 50, 30, 30, 30, 30, 50, 10, 50]
    Image.new("RGB", (WIDTH, HEIGHT)).save(tmp_path / "a.png")
    truth = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [
            {"image_id": 1, "category_id": 1, "bbox": [10, 10, 40, 40], "segmentation": [outline]}
        ],
    }
    write_files(tmp_path, {"truth.json": truth})
    shapes = [Polygons.of(outline)]
    box = np.array([[10, 10, 50, 50]])
    found = frcnn.Detections(
        box, np.array([0.7]), np.array([0]), ("cat",), WIDTH, HEIGHT, tmp_path / "a.png", shapes=shapes
    )
    frcnn.write_detections([found], tmp_path / "out", target)
    assert frcnn.evaluate(tmp_path / "truth.json", tmp_path / "out", iou_type="segm").summary["AP"] == 1
