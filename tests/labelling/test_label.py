"""`frcnn label` behind its page, and `frcnn data next`."""

import json
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

import frcnn
import labelling as benchmark
from clips import picture_of, write_clip
from frcnn.api import labelling as api
from frcnn.api.labelling import next_photos
from frcnn.labelling.assisted.choosing import Look, ranked
from frcnn.labelling.assisted.labels import Label
from frcnn.labelling.assisted.photos import frames
from frcnn.labelling.assisted.routes import create_app
from frcnn.labelling.assisted.suggesting import Suggester, in_classes
from frcnn.labelling.assisted.tallies import Tally, recounted, tally
from full_disk import room_for
from labelling_page import CAT, DOG, FAINT, labels_in, opened, scripted_detector, write_photos
from shapes import SMALL_FROZEN_MODEL

A_CAT = [{"name": "cat", "box": CAT}]
ONNX_MODEL = Path(__file__).parents[1] / "stored/fc42612/model.onnx"


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@contextmanager
def page_of(photos, out, password="", **options):
    with opened(photos, out, **options) as assistant:
        client = TestClient(create_app(assistant, password), "http://localhost")

        def get(name):
            (card,) = [card for card in client.get("/api/photos").json()["photos"] if card["name"] == name]
            return client.get(f"/api/photos/{card['key']}").json()

        def save(name, labels, state="confirmed", **more):
            photo = get(name)
            change = {"version": photo["version"], "state": state, "labels": labels} | more
            return client.put(f"/api/photos/{photo['key']}", json=change)

        def status():
            return client.get("/api/status").json()

        yield SimpleNamespace(client=client, assistant=assistant, get=get, save=save, status=status)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_only_confirmed_photos_are_in_the_dataset_and_the_rest_survives_a_restart(tmp_path, out):
    before = contents(photos := write_photos(tmp_path / "photos", 5))
    with page_of(photos, out) as page:
        page.save("0.jpg", [{"name": "犬", "box": [-5, 10, 60, 500], "score": 0.4}])
        page.save("1.jpg", [])
        page.save("2.jpg", A_CAT, "draft")
        page.save("3.jpg", None, "skipped")
    assert labels_in(out) == {"0.jpg": [("犬", 0, 10, 60, 100)], "1.jpg": []}
    assert frcnn.check_dataset(out) == []
    assert "score" not in (out / "images/0.json").read_text()
    assert contents(photos) == before

    with page_of(photos.rename(tmp_path / "moved"), out) as page:
        states = [page.get(f"{number}.jpg")["state"] for number in range(5)]
        assert states == ["confirmed", "confirmed", "draft", "skipped", "new"]
        assert page.get("2.jpg")["labels"] == A_CAT
        assert [photo.name for photo in page.assistant.next_photos(9)] == ["2.jpg", "4.jpg", "3.jpg"]
        page.save("0.jpg", A_CAT, "draft")
    assert labels_in(out) == {"1.jpg": []}


def test_photos_of_one_name_and_size_stay_apart(tmp_path, out):
    for shade, batch in enumerate(("monday", "tuesday")):
        (tmp_path / batch).mkdir()
        Image.new("RGB", (200, 100), (shade, 0, 0)).save(tmp_path / batch / "a.bmp")
        with page_of(tmp_path / batch, out) as page:
            photo = page.client.post("/api/next").json()
            change = {"version": photo["version"], "state": "confirmed", "labels": A_CAT[:shade]}
            page.client.put(f"/api/photos/{photo['key']}", json=change)
    assert labels_in(out) == {"a.bmp": [], "a-2.bmp": [("cat", *CAT)]}
    with page_of(out, out) as page:
        assert page.client.post("/api/next").json() is None
        assert "only copy" in page.save("a.bmp", [], "draft").json()["detail"]


def test_a_stale_save_is_refused_and_a_repeated_one_is_not(photos, out):
    with page_of(photos, out) as page:
        first = page.get("0.jpg")["version"]
        assert [page.save("0.jpg", A_CAT, version=first).status_code for _ in range(2)] == [200, 200]
        stale = page.save("0.jpg", [], version=first)
        assert (stale.status_code, stale.json()["photo"]["labels"]) == (409, A_CAT)
        assert len({page.client.post(f"/api/next?tab={tab}").json()["name"] for tab in "ab"}) == 2
        with pytest.raises(frcnn.FrcnnError, match="another `frcnn label`"), opened(photos, out):
            pass
    assert labels_in(out) == {"0.jpg": [("cat", *CAT)]}


@pytest.mark.parametrize("room", [0, 250, 2000])
def test_a_full_disk_leaves_the_dataset_as_it_was(room, photos, out):
    with page_of(photos, out) as page:
        page.save("0.jpg", A_CAT)
        with room_for(room):
            refused = [page.save("1.jpg", A_CAT), page.save("0.jpg", A_CAT * 20)]
        assert [answer.status_code for answer in refused] == [507, 507]
        assert labels_in(out) == {"0.jpg": [("cat", *CAT)]}
        assert page.save("1.jpg", A_CAT).status_code == 200


def test_a_confirmation_that_was_cut_short_is_a_draft_and_other_tools_edits_hold(photos, out):
    with page_of(photos, out) as page:
        page.save("0.jpg", A_CAT)
        page.save("1.jpg", A_CAT)
    (out / "images/0.json").unlink()
    (out / "images/1.json").write_text((out / "images/1.json").read_text().replace("cat", "lynx"))
    with page_of(photos, out) as page:
        assert (page.get("0.jpg")["state"], page.get("0.jpg")["labels"]) == ("draft", A_CAT)
        assert page.get("1.jpg")["labels"] == [{"name": "lynx", "box": CAT}]
    assert list(labels_in(out)) == ["1.jpg"]


@pytest.mark.parametrize(
    "label",
    [{"name": "", "box": CAT}, {"name": "a\nb", "box": CAT}, {"name": "cat", "box": [1, 2]}, {"box": CAT}],
)
def test_a_bad_label_is_refused(label, photos, out):
    with page_of(photos, out) as page:
        assert page.save("0.jpg", [label]).status_code == 400
    assert not (out / "images").exists()


def test_other_origins_and_hosts_are_refused(photos, out):
    with page_of(photos, out) as page:
        for headers in ({"Host": "other.test"}, {"Origin": "http://other.test"}, {"Origin": "null"}):
            assert page.client.post("/api/classes", json={"new": "x"}, headers=headers).status_code == 403
        assert page.client.get("/", headers={"Origin": "http://localhost"}).status_code == 200
        assert page.client.get("/review.js").status_code == 404
        assert page.status()["classes"] == []
    with page_of(photos, out, password="word") as page:
        paths = "/api/status", "/?key=wrong", "/?key=word", "/api/status"
        assert [page.client.get(path).status_code for path in paths] == [403, 403, 200, 200]


def test_a_dataset_is_corrected_with_its_splits_outlines_and_marks(few_outlined, tmp_path, out):
    source = Path(shutil.copytree(few_outlined, tmp_path / "data"))
    content = json.loads((source / "train/labels.json").read_text())
    content["annotations"][0]["iscrowd"] = 1
    (source / "train/labels.json").write_text(json.dumps(content))
    with page_of(source, out) as page:
        first = page.client.post("/api/next").json()
        assert (first["name"], first["waiting"]) == ("train/train0.png", False)
        assert page.status()["given"] == 11
        assert "data convert" in page.client.post("/api/classes", json={"old": "disc", "new": "x"}).text
        page.client.post("/api/keep")
    assert labels_in(out) == labels_in(source)
    given, kept = (sorted(frcnn.read_dataset(path), key=lambda i: i.path.name) for path in (source, out))
    for one, other in zip(given, kept, strict=True):
        assert (one.splits, one.ignored.tolist()) == (other.splits, other.ignored.tolist())
        assert np.array_equal(one.masks, other.masks)
    assert sum(image.ignored.sum() for image in kept) == 1


def test_renaming_a_class_changes_every_photo(photos, out):
    with page_of(photos, out, classes=["dgo", "cat", "unused"]) as page:
        page.save("0.jpg", [{"name": "dgo", "box": DOG}, *A_CAT])
        page.save("1.jpg", [{"name": "dgo", "box": DOG}], "draft")
        changes = ("dgo", "dog"), ("unused", ""), ("cat", "")
        answers = [page.client.post("/api/classes", json={"old": old, "new": new}) for old, new in changes]
        assert [answer.status_code for answer in answers] == [200, 200, 400]
        assert page.get("1.jpg")["labels"] == [{"name": "dog", "box": DOG}]
    assert labels_in(out) == {"0.jpg": [("dog", *DOG), ("cat", *CAT)]}
    assert frcnn.read_dataset(out).classes == ("dog", "cat")


def test_a_videos_frames_are_labelled(tmp_path, out):
    write_clip(clip := tmp_path / "clip.mp4", [picture_of()] * 60)
    names = [frame.name for frame in frames([clip], tmp_path / "frames")]
    assert names == ["clip_000000.jpg", "clip_000025.jpg", "clip_000050.jpg"]
    with page_of(clip, out) as page:
        page.save(names[0], [])
    with page_of(clip, out) as page:
        assert page.get(names[0])["state"] == "confirmed"


def test_an_unreadable_photo_is_passed_over_and_any_other_is_shown_as_a_jpeg(tmp_path, out, caplog):
    (photos := tmp_path / "photos").mkdir()
    (photos / "bad.jpg").write_text("no image")
    Image.new("CMYK", (30, 20)).save(photos / "print.tif")
    with page_of(photos, out) as page:
        photo = page.client.post("/api/next").json()
        picture = Image.open(BytesIO(page.client.get(photo["picture"]).content))
        assert (picture.format, picture.size) == ("JPEG", (30, 20))
        assert page.client.post(f"/api/next?after={photo['key']}").json() is None
        assert page.status()["unreadable"] == 1
    assert "bad.jpg" in caplog.text


def test_suggestions_and_click_proposals(photos, out):
    with page_of(photos, out, classes=["Cat", "fox"]) as page:
        assert page.get("0.jpg")["waiting"]
        page.assistant.work()
        photo = page.get("0.jpg")
        assert [(label["name"], label["box"]) for label in photo["labels"]] == [("Cat", CAT), ("", DOG)]

        def proposed(*point, labels=()):
            click = {"point": point, "labels": labels}
            answer = page.client.post(f"/api/photos/{photo['key']}/proposal", json=click).json()
            return answer and answer["box"]

        assert [proposed(180, 70), proposed(80, 90), proposed(40, 30, labels=A_CAT)] == [FAINT, None, None]


def test_words_are_the_classes_and_name_the_first_suggestions(photos, out):
    with page_of(photos, out, words=["dog"]) as page:
        page.get("0.jpg")
        page.assistant.work()
        assert api.load.call_args.kwargs["words"] == ["dog"]
        assert [label["box"] for label in page.get("0.jpg")["labels"]] == [DOG]
        assert [entry["name"] for entry in page.status()["classes"]] == ["dog"]


def test_a_models_classes_become_the_users():
    found = [Label(name, (0, 0, 1, 1), score=1) for name in ("cat", "dog")]

    def names(*classes):
        return [label.name for label in in_classes(found, ["cat", "dog"], classes)]

    assert [names(), names("fox"), names("dog", "fox")] == [["", ""], ["fox", "fox"], ["", "dog"]]
    # The cat is too unlikely to be suggested, but a click on it may mean a dog.
    only_dogs = in_classes(found, ["cat", "dog"], ["dog"])
    assert [(label.name, label.score) for label in only_dogs] == [("", 0.1), ("dog", 1)]


def test_a_tally_counts_each_object_once_and_only_under_its_class():
    cat, dog = Label("cat", tuple(CAT)), Label("dog", tuple(DOG))
    assert tally([cat, cat, Label("cat", tuple(DOG))], [cat, dog]) == Tally(objects=2, suggested=3, right=1)
    assert recounted(Tally(objects=1, suggested=3, right=1), [cat, dog]) == Tally(2, 3, 1)


def test_the_threshold_goes_to_where_the_most_work_is_saved():
    found = [Label("cat", tuple(box), score=score) for box, score in ((CAT, 0.9), (DOG, 0.7), (FAINT, 0.5))]
    suggester = Suggester("", lambda _: found, default_threshold=0.2, default_merit=0)
    for _ in range(5):
        suggester.try_on(SimpleNamespace(labels=lambda: found[:2]))
    # Ten objects say 0.6, and the default counts as ten more.
    assert (suggester.threshold(), suggester.merit()) == (pytest.approx(0.4), 1)


@pytest.mark.slow
def test_the_model_learns_from_confirmed_photos_and_is_judged_before_it_does(few_shapes, tmp_path, out):
    truths = benchmark.true_labels(benchmark.training_photos(few_shapes, photos := tmp_path / "photos"))
    first, second, *_ = (name for name, labels in truths.items() if labels)
    with page_of(photos, out, settings=SMALL_FROZEN_MODEL) as page:
        page.save(first, truths[first], suggested=[])
        page.assistant.work()
        page.save(second, [{"name": "new", "box": [9, 9, 50, 50]}], suggested=A_CAT)
        page.save(second, [{"name": "new", "box": [9, 9, 50, 50]}] * 2, suggested=[])
        page.assistant.work()
        status = page.status()
        assert status["learnedFrom"] == 2
        assert status["tallies"][1] == {"objects": 2, "suggested": 1, "right": 0}
        assert status["suggester"] == "your own model"
        upcoming = page.client.post("/api/next").json()
        assert not upcoming["waiting"]
        assert page.assistant.candidates(page.assistant.project.photos[upcoming["key"]])
    assert "new" in frcnn.load(out / ".frcnn").classes
    assert not (out / ".frcnn/features").exists()
    with page_of(photos, out, settings=SMALL_FROZEN_MODEL) as page:
        key = page.client.post("/api/next").json()["key"]
        page.assistant.work()
        boxes = [label.box for label in page.assistant.candidates(page.assistant.project.photos[key])]
        assert len(boxes) > 3  # which is all that the first model finds


def test_labelling_goes_on_if_the_model_fails(photos, out):
    with page_of(photos, out, settings={"trained_stages": 1}) as page:
        page.save("0.jpg", A_CAT)
        page.assistant.run()
        assert "frozen backbone" in page.status()["failure"]
        assert not page.get("1.jpg")["waiting"]
        assert page.save("1.jpg", A_CAT).status_code == 200


def test_the_ranking_prefers_many_objects_and_rare_classes_and_puts_copies_last(tmp_path):
    looks = [Look.of(path) for path in sorted(write_photos(tmp_path, 4).iterdir())]
    looks = [look._replace(features=np.eye(4)[number]) for number, look in enumerate(looks)]
    cat, dog = (Label(name, (0, 0, 1, 1), score=1) for name in ("cat", "dog"))

    def order(*arguments):
        return [index for index, _ in ranked(*arguments)]

    detections = [[], [cat] * 3, [dog] * 2, [cat], [cat] * 3]
    assert order([*looks, looks[1]], detections) == [1, 2, 3, 0, 4]
    assert order(looks, detections[:4], [], [["cat"]] * 99) == [2, 1, 3, 0]
    assert order(looks, detections[:4], [looks[1]])[-1] == 1
    # Four cats and no dog add sqrt(1 + 2) - 1 = 0.73, and one of each adds 2 * (sqrt(2) - 1) = 0.83.
    assert order(looks[:2], [[cat] * 4, [cat, dog]]) == [1, 0]


def test_a_typical_photo_comes_before_an_odd_one_and_the_next_is_of_another_kind(tmp_path):
    rng = np.random.default_rng(0)
    kinds = [2, 0, 0, 1, 0, 1]
    looks = [Look.of(path) for path in sorted(write_photos(tmp_path, len(kinds)).iterdir())]
    features = np.eye(3)[kinds] + rng.normal(0, 0.02, (len(kinds), 3))
    looks = [look._replace(features=row) for look, row in zip(looks, features, strict=True)]
    assert [kinds[index] for index, _ in ranked(looks, [[]] * len(looks), limit=3)] == [0, 1, 2]


def test_next_leaves_out_what_has_labels_and_knows_a_resized_copy(tmp_path):
    photos = write_photos(tmp_path / "photos", 4)
    listed = {"images": [{"id": 1, "file_name": "0.jpg"}], "categories": [{"id": 1, "name": "cat"}]}
    box = {"image_id": 1, "category_id": 1, "bbox": [1, 1, 9, 9]}
    (photos / "coco.json").write_text(json.dumps(listed | {"annotations": [box]}))
    Image.open(photos / "0.jpg").resize((180, 90)).save(photos / "0 copy.jpg", quality=50)
    best = next_photos(photos, scripted_detector())
    assert sorted(photo.image.name for photo in best[:3]) == ["1.jpg", "2.jpg", "3.jpg"]
    assert [(photo.image.name, photo.worth, photo.objects) for photo in best[3:]] == [("0 copy.jpg", 0, 2)]


def test_next_prints_paths(cli, photos):
    command = "data", "next", photos, "--model", ONNX_MODEL, "--count", 2
    paths = cli(*command).out.splitlines()
    assert [Path(path).parent for path in paths] == [photos, photos]
    assert [entry["image"] for entry in json.loads(cli(*command, "--json").out)] == paths


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("label photos --port 0 --out photos/labels", "would mix with the photos"),
        ("label photos --port 0 --out .", "would pass for part of the dataset"),
        ("label photos --port 0 --out other", "holds images or labels already"),
        ("label absent --port 0 --out out", "absent does not exist"),
        ("label photos --port 0 --out out --model absent", "absent does not exist"),
        ("label photos --port 0 --out out --set nonsense=1", "nonsense"),
        ("train photos --out out", "`frcnn label photos --out labels`"),
        ("data check photos", "`frcnn train photos --words"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(command, message, cli, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photos(tmp_path / "other", 1)
    before = contents(tmp_path)
    done = cli(*command.split())
    assert (done.status, done.err.count("error: ")) == (1, 1)
    assert message in done.err
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_killed_server_loses_nothing_and_ctrl_c_names_the_next_step(photos, out):
    command = [
        sys.executable,
        "-m",
        "frcnn",
        "label",
        photos,
        "--out",
        out,
        "--port=0",
        "--model",
        ONNX_MODEL,
    ]
    for stop in (signal.SIGKILL, signal.SIGINT):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                address = server.stderr.readline().split()[-1]
                with httpx.Client(base_url=address, trust_env=False, timeout=60, verify=False) as client:
                    photo = client.post("/api/next").json()
                    change = {"version": photo["version"], "state": "confirmed", "labels": []}
                    client.put(f"/api/photos/{photo['key']}", json=change).raise_for_status()
                server.send_signal(stop)
                said = server.communicate(timeout=60)[1]
            finally:
                server.kill()
    assert f"2 confirmed photo(s) are in {out}" in said
    assert "Traceback" not in said
    assert len(labels_in(out)) == 2


def test_the_simulated_persons_actions():
    truth = [*A_CAT, {"name": "dog", "box": DOG}, {"name": "dog", "box": FAINT}]
    # Three boxes of two clicks, a change of class, and the key that confirms.
    assert benchmark.drawing_actions(truth) == 8
    suggested = [*A_CAT, {"name": "cat", "box": DOG}, {"name": "cat", "box": [0, 60, 9, 99]}]
    # One is deleted, one is selected and renamed, one is drawn or else clicked on, and the key confirms.
    assert benchmark.correcting_actions(suggested, truth, lambda *_: None, 0.5) == 6
    assert benchmark.correcting_actions(suggested, truth, lambda *_: truth[2], 0.5) == 5
