"""`frcnn data review`: the ranking, the cross-validation and the table."""

import csv
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import frcnn
from frcnn.data.cleaning import clean
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.detections import Detections
from frcnn.data.objects import make_objects
from frcnn.labelling import cross_validation
from frcnn.labelling.cross_validation import deal, fold_count
from frcnn.labelling.ranking import rank_suspects
from frcnn.labelling.suspects import Kind
from frcnn.model.runtime import Runtime
from frcnn.structures.boxes import Size
from frcnn.structures.instances import Instances
from frcnn.structures.provenance import Provenance
from frcnn.training.budget import Budget
from frcnn.training.data.loading import Loader
from label_faults import FAULTS, found_by, plant, pointers_of
from layouts import write_image, write_voc
from painted import CAT, CLASSES, FORMULA, MARKUP, PAINTED, SOUND, labels_of, perfect_detector, write_painted
from shapes import SMALL_FROZEN_MODEL, as_options

BOX, ELSEWHERE = (10, 10, 40, 40), (60, 50, 90, 80)


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    return write_painted(tmp_path_factory.mktemp("painted"))


def sample_of(boxes, labels, **fields):
    return Sample(0, Path(f"{id(boxes)}.png"), Path(), make_objects(boxes, labels, **fields), Size(100, 100))


def detected(boxes, labels, score=0.9):
    return Instances(
        np.array(boxes, float).reshape(-1, 4), np.full(len(labels), score), np.array(labels, int)
    )


def ranked(found):
    """The suspects among these images, and twenty more on which the labels and the detector agree."""
    found = found | {sample_of([BOX], [0]): detected([BOX], [0]) for _ in range(20)}
    return rank_suspects(Dataset(Path(), ("cat", "dog"), tuple(found)), found)


def test_each_fault_is_the_only_suspect_of_its_image_and_accepting_all_mends_them(painted, tmp_path):
    frcnn.review_dataset(painted, tmp_path, model=perfect_detector())
    text = (tmp_path / "suspects.csv").read_text("utf-8")
    header, *rows = csv.reader(text.splitlines())
    assert header[:8] == ["image", "kind", "score", "class", "x1", "y1", "x2", "y2"]
    scores = [float(row.pop(2)) for row in rows]
    assert scores == sorted(scores, reverse=True)
    assert sorted(",".join(row).replace(".0", "") for row in rows) == [
        f"test/twice.png,duplicate,{CAT},5,5,25,35,,,,,,,",
        f"train/missing.png,missing label,{CAT},5,5,25,35,,,,,,,",
        f"train/renamed.png,wrong class,{MARKUP},40,10,70,30,'{FORMULA},,,,,'{FORMULA},",
        f"val/added.png,box on nothing,'{FORMULA},75,50,95,70,,,,,,,",
        f"val/shifted.png,loose box,{MARKUP},31,50,61,75,,20,50,50,75,20 50 50 75,",
    ]
    (tmp_path / "suspects.csv").write_text(marked := text.replace(",\n", ",accept\n"), "utf-8")
    mended = frcnn.mend_dataset(painted, tmp_path / "suspects.csv")
    assert labels_of(mended) == [sorted(PAINTED)] * len(mended)

    assert frcnn.review_dataset(mended, tmp_path, model=perfect_detector()) == []
    assert (tmp_path / "suspects.csv.~1~").read_text("utf-8") == marked


@pytest.mark.parametrize(
    ("kind", "column", "value"),
    [
        ("wrong class", "new_class", CAT),
        ("loose box", "new_x1", 23),
        ("loose box", "new_class", CAT),
        ("box on nothing", "new_class", CAT),
    ],
)
@pytest.mark.parametrize("decision", ["reject", ""])
def test_a_correction_in_a_row_that_is_not_accepted_is_refused(
    kind, column, value, decision, painted, tmp_path
):
    frcnn.review_dataset(painted, tmp_path, model=perfect_detector())
    rows = list(csv.DictReader((tmp_path / "suspects.csv").read_text("utf-8").splitlines()))

    def mend():
        with (tmp_path / "decisions.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
        return frcnn.mend_dataset(painted, tmp_path / "decisions.csv")

    for row in rows:
        row["decision"] = "accept" if row["kind"] == "duplicate" else decision
    assert labels_of(mend()).count(sorted(PAINTED)) == len(SOUND) + 1  # a proposal is no correction
    place = [row["kind"] for row in rows].index(kind)
    rows[place][column] = value
    with pytest.raises(frcnn.FrcnnError, match=f"line {place + 2}: the new_ columns hold a correction"):
        mend()


def test_the_page_repeats_the_warnings_even_if_the_logger_is_silenced(tmp_path, caplog):
    write_painted(tmp_path / "data", {"train/a": [*PAINTED, (CAT, 200, 10, 230, 30)]})
    data = replace(frcnn.read_dataset(tmp_path / "data"), warnings=("b.xml was left out",))
    caplog.set_level(logging.ERROR, "frcnn")
    caplog.handler.setLevel(logging.NOTSET)
    frcnn.review_dataset(data, tmp_path / "review", model=perfect_detector())
    page = (tmp_path / "review/index.html").read_text("utf-8")
    assert "lies outside the image; it was dropped" in page
    assert "b.xml was left out" in page
    assert not caplog.text


def test_the_benchmark_credits_a_perfect_detector_with_every_planted_fault(tmp_path):
    original = clean(frcnn.read_dataset(write_painted(tmp_path, SOUND)))[0]
    faulty, faults = plant(original, 4 / 36, seed=0)
    assert [fault.kind for fault in faults] == list(FAULTS)
    found = {ours: theirs.instances() for ours, theirs in zip(faulty.samples, original.samples, strict=True)}
    assert len(found_by(pointers_of(rank_suspects(faulty, found)), faults)) == 4
    others = plant(original, 4 / 36, seed=5)[1]
    assert not found_by(pointers_of(rank_suspects(faulty, found)), others)


@pytest.mark.parametrize(
    "sample",
    [
        sample_of([(50, 40, 100, 100)], [0], crowd=True),
        sample_of([ELSEWHERE], [1], difficult=True),
        replace(sample_of([], []), regions=make_objects([(50, 40, 100, 100)], [0])),
        replace(sample_of([], []), verified=frozenset(["dog"])),
    ],
    ids=["crowd", "difficult", "ignored region", "class not verified"],
)
def test_no_label_is_missing_where_none_is_due(sample):
    assert [s.kind for s in ranked({sample_of([], []): detected([ELSEWHERE], [0])})] == [Kind.MISSING]
    assert ranked({sample: detected([ELSEWHERE], [0])}) == []


def test_of_two_labels_on_one_object_the_worse_is_the_duplicate():
    (suspect,) = ranked({sample_of([(12, 10, 42, 40), BOX], [0, 0]): detected([BOX], [0])})
    assert (suspect.kind, suspect.box) == (Kind.DUPLICATE, (12, 10, 42, 40))


def test_a_shifted_label_stands_out_where_the_detectors_own_boxes_are_loose():
    """Every IoU here lies between 0.3 and 0.9, and the shifted label's 0.5 is nothing unusual."""
    found = {sample_of([BOX], [0]): detected([(10, 10, 40, bottom)], [0]) for bottom in range(20, 37)}
    found[sample_of([shifted := (20, 10, 50, 40)], [0])] = detected([BOX], [0])
    first, *_ = rank_suspects(Dataset(Path(), ("cat",), tuple(found)), found)
    assert (first.kind, first.box, first.new_box) == (Kind.LOOSE, shifted, BOX)


def test_a_class_that_is_always_taken_for_another_ranks_below_a_lone_wrong_class():
    unlearned = {sample_of([BOX], [1]): detected([BOX], [0]) for _ in range(19)}
    suspects = ranked(unlearned | {sample_of([BOX], [0]): detected([BOX], [1], 0.7)})
    assert (suspects[0].kind, suspects[0].name) == (Kind.WRONG_CLASS, "cat")


def test_a_class_that_the_detector_never_finds_ranks_below_a_lone_miss():
    never_found = {sample_of([ELSEWHERE], [1]): detected([], []) for _ in range(30)}
    assert ranked(never_found | {sample_of([BOX], [0]): detected([], [])})[0].name == "cat"


corners = st.tuples(*[st.integers(0, 5)] * 2, *[st.integers(6, 12)] * 2)
objects = st.lists(st.tuples(corners, st.integers(0, 1)), max_size=4)


@given(st.lists(st.tuples(objects, objects, st.floats(0.01, 1)), min_size=1, max_size=3))
def test_any_labels_and_detections_give_at_most_one_suspect_for_each_label(images):
    found = {}
    for labels, detections, score in images:
        sample = sample_of([box for box, _ in labels], [label for _, label in labels])
        found[sample] = detected([box for box, _ in detections], [label for _, label in detections], score)
    suspects = rank_suspects(Dataset(Path(), ("cat", "dog"), tuple(found)), found)
    assert all(0 < s.score <= 1 and s.new_name != s.name and s.new_box != s.box for s in suspects)
    assert sum(s.kind != Kind.MISSING for s in suspects) <= sum(len(labels) for labels, *_ in images)


def test_a_model_is_said_to_have_seen_its_training_labels(painted, tmp_path, caplog):
    detector = perfect_detector(provenance=Provenance().with_run([painted / "train/0000.png"], []))
    frcnn.review_dataset(painted, tmp_path, model=detector)
    # The painted images are all the same file.
    assert "was trained on 17 of these 17 images" in caplog.text
    assert "was trained on 17 of these 17 images" in (tmp_path / "index.html").read_text("utf-8")


def test_classes_that_a_model_lacks_are_not_judged_unless_a_map_names_them(painted, tmp_path, caplog):
    detector = perfect_detector(("CAT", "sum", "dog"))
    suspects = frcnn.review_dataset(painted, tmp_path, model=detector)
    assert {suspect.kind for suspect in suspects} == {Kind.MISSING, Kind.DUPLICATE}
    assert "lacks 2 of the 3 classes" in caplog.text
    names = dict(zip(detector.classes, CLASSES, strict=True))
    assert len(frcnn.review_dataset(painted, tmp_path, model=detector, class_map=names)) == 5
    with pytest.raises(frcnn.FrcnnError, match="no name in common"):
        frcnn.review_dataset(painted, tmp_path, model=perfect_detector(("a", "b", "c")))


def test_images_that_were_not_covered_are_counted_and_still_checked_for_duplicates(painted, tmp_path, caplog):
    suspects = frcnn.review_dataset(painted, tmp_path, model=perfect_detector(), minutes=1e-9)
    assert "only 1 of the 17 images were compared" in caplog.text
    assert Kind.DUPLICATE in {suspect.kind for suspect in suspects}


def test_folds_share_out_a_rare_class_and_grow_in_number_with_the_time():
    samples = [sample_of([BOX] * 2, [0, number % 2 * (number < 6)]) for number in range(12)]
    folds = deal(samples, 3)
    assert [sum(1 in sample.objects["label"] for sample in fold) for fold in folds] == [1, 1, 1]
    assert sorted(map(id, sum(folds, []))) == sorted(map(id, samples))  # noqa: RUF017
    assert [fold_count(passes, 100) for passes in (-1, 15, 16, 1000)] == [2, 2, 3, 5]
    assert fold_count(1000, 3) == 3


def test_no_head_detects_in_an_image_that_it_has_learned_from(few_shapes, tmp_path, monkeypatch):
    dataset, learned, computed = clean(frcnn.read_dataset(few_shapes))[0], [], []
    first_weights, batches, features = [], Loader.batches, Loader.computed

    def learning(loader, plan):
        if not learned[-1]:
            first_weights.append(torch.cat([p.detach().flatten() for p in loader.network.parameters()]))
        learned[-1].update(key.image for keys in plan for key in keys)
        return batches(loader, plan)

    def detecting(validation, sample):
        assert learned[-1] and dataset.samples.index(sample) not in learned[-1]
        return detect(validation, sample)

    def training(validation, *arguments):
        learned.append(set())
        train(validation, *arguments)

    detect, train = cross_validation._CrossValidation._detect, cross_validation._CrossValidation._train
    monkeypatch.setattr(cross_validation._CrossValidation, "_detect", detecting)
    monkeypatch.setattr(cross_validation._CrossValidation, "_train", training)
    monkeypatch.setattr(Loader, "batches", learning)
    monkeypatch.setattr(
        Loader, "computed", lambda self, views: computed.extend(views) or features(self, views)
    )
    found = cross_validation.held_out_detections(
        dataset, SMALL_FROZEN_MODEL, Budget(epochs=1), Runtime.choose("cpu", "float32"), tmp_path
    )
    assert set(found) == set(dataset.samples) and len(computed) == len(dataset)
    assert len(first_weights) == 2 and torch.equal(*first_weights)


def test_detections_in_tiles_are_carried_back_to_the_image(tmp_path, monkeypatch):
    def labels_as_detections(loader, numbers):
        tiles = [loader.views.samples[number] for number in numbers]
        return {
            t: Detections.from_instances(t.instances(), loader.network.classes, t.size, t.path) for t in tiles
        }, 0

    write_voc(tmp_path / "data", {stem: [("cat", 70, 60, 80, 72)] for stem in "ab"})
    monkeypatch.setattr(cross_validation, "predict", labels_as_detections)
    dataset, settings = (
        clean(frcnn.read_dataset(tmp_path / "data"))[0],
        SMALL_FROZEN_MODEL | {"input.tile": 64},
    )
    found = cross_validation.held_out_detections(
        dataset, settings, Budget(1), Runtime.choose("cpu"), tmp_path
    )
    assert [image.boxes.round(3).tolist() for image in found.values()] == [[[70, 60, 80, 72]]] * 2


def test_the_command_cross_validates_and_leaves_only_its_two_files(tmp_path, cli):
    write_voc(tmp_path / "data/train", {stem: [("cat", *BOX)] * 2 for stem in "abc"})
    write_image(tmp_path / "data/train/background.jpg")
    (tmp_path / "data/train/c.jpg").write_text("broken")
    out, state = tmp_path / "out", torch.get_rng_state()
    with torch.no_grad():
        done = cli(
            "data",
            "review",
            tmp_path / "data",
            "--out",
            out,
            "--minutes=1e-6",
            *as_options(SMALL_FROZEN_MODEL),
        )
    assert done.out.split() == [str(out / "suspects.csv"), str(out / "index.html")]
    assert sorted(path.name for path in out.iterdir()) == ["index.html", "suspects.csv"]
    assert all(fact in done.err for fact in ("1 images cannot be read", "give more --minutes", "duplicate 2"))
    assert "so its suspects mean little" in (out / "index.html").read_text("utf-8")
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--out data/review", "choose a folder outside it"),
        ("--out mine", "suspects.csv exists already"),
        ("--out new --minutes 0", "minutes must be more than 0"),
        ("--out new --class-map names.csv", "give --model too"),
        ("--out new --set trained_stages=2", "on a frozen backbone"),
        ("--out new", "at least 2 images with objects"),
    ],
)
def test_a_refusal_says_why_and_writes_nothing(options, message, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    write_voc(tmp_path / "data", {"a": [("cat", *BOX)]})
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/suspects.csv").write_text("my own notes")
    before = sorted(tmp_path.rglob("*"))
    done = cli("data", "review", "data", *as_options(SMALL_FROZEN_MODEL), *options.split())
    assert done.status == 1 and message in done.err and sorted(tmp_path.rglob("*")) == before
