import argparse
import json
import pickle
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torchvision.models import get_model_weights
from torchvision.models.detection.anchor_utils import AnchorGenerator

import frcnn
from frcnn.api.conversion import SAMPLE_PHOTO
from frcnn.config.published import RELEASED, TORCHVISION
from frcnn.data.class_names import read_class_names
from frcnn.utils.errors import DatasetError
from frcnn.weights.importing.foreign import read_tensors
from frcnn.weights.model_file import read_header
from peers import agreeing, agreeing_keypoints, agreeing_masks, as_tensor, detections_of, torchvision_model
from shapes import as_options

FPN, MOBILENET = "fasterrcnn_resnet50_fpn", "fasterrcnn_mobilenet_v3_large_320_fpn"
KEYPOINTS = "keypointrcnn_resnet50_fpn"
PHOTO = Image.open(SAMPLE_PHOTO).crop((0, 0, 512, 363))
THEIR_SIZE = {"min_size": 150, "max_size": 250, "rpn_post_nms_top_n_test": 40}
OUR_SIZE = {"input.short_side": 150, "input.long_side": 250, "head.rpn.post_nms_top_k": 40}


@cache
def peer(name, classes=4):
    fewer = {"rpn_post_nms_top_n_test": 12} if "mask" in name else {}
    return torchvision_model(name, PHOTO, num_classes=classes, **THEIR_SIZE | fewer)


def fraction_agreeing(model, detector, photo=PHOTO):
    boxes, scores, labels, *masks = detections_of(model, photo)
    assert len(scores) >= 10
    assert scores.max() - scores.min() > 0.3
    found = detector.detect(photo, 0.05, max_detections=100)
    assert len(found) == pytest.approx(len(scores), abs=1)
    same = np.array(agreeing(boxes, scores, labels, found))
    if masks:
        assert 0.001 < masks[0].mean() < 0.5
        same &= agreeing_masks(boxes, labels, masks[0], found)
    return same.mean()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    torch.save(peer(MOBILENET).state_dict(), path := tmp_path_factory.mktemp("peer") / "bare.pth")
    return path


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in RELEASED if "rcnn" in name and name != KEYPOINTS])
def test_an_imported_model_gives_the_detections_of_torchvision(name, tmp_path):
    torch.save(peer(name).state_dict(), tmp_path / "in.pth")
    preset = name if "mobilenet" in name else None
    settings = OUR_SIZE | {"head.rpn.post_nms_top_k": peer(name).rpn.post_nms_top_n()}
    frcnn.import_model(tmp_path / "in.pth", tmp_path / "m.safetensors", preset=preset, settings=settings)
    detector = frcnn.load(tmp_path / "m.safetensors", device="cpu", precision="float32")
    assert detector.classes == ("1", "2", "3")
    for photo in (PHOTO, PHOTO.crop((100, 0, 220, 363))):
        assert fraction_agreeing(peer(name), detector, photo) >= 0.97


@pytest.mark.slow
def test_an_imported_keypoint_rcnn_gives_the_points_of_torchvision(tmp_path):
    model = torchvision_model(KEYPOINTS, PHOTO, **THEIR_SIZE | {"rpn_post_nms_top_n_test": 5})
    torch.save(model.state_dict(), tmp_path / "in.pth")
    settings = OUR_SIZE | {"head.rpn.post_nms_top_k": 5}
    frcnn.import_model(tmp_path / "in.pth", tmp_path / "m.safetensors", settings=settings)
    found = frcnn.load(tmp_path / "m.safetensors", device="cpu", precision="float32").detect(PHOTO, 0.05)
    boxes, _, _, keypoints = detections_of(model, PHOTO)
    agree = agreeing_keypoints(boxes, keypoints, found)
    assert len(agree) >= 34 and np.mean(agree) >= 0.99
    assert found.skeleton.names[1] == "left_eye"


@pytest.mark.slow
def test_an_imported_ssd300_gives_the_detections_of_torchvision(tmp_path):
    ssd = torchvision_model(
        "ssd300_vgg16", PHOTO, num_classes=21, score_thresh=0.05, detections_per_img=10_000
    )
    torch.save({"model": ssd.state_dict()}, tmp_path / "in.pth")
    names = ["N/A" if row in (3, 7) else str(row) for row in range(1, 21)]
    frcnn.import_model(tmp_path / "in.pth", tmp_path / "m.safetensors", classes=names)
    found = frcnn.load(tmp_path / "m.safetensors", precision="float32").detect(
        PHOTO, 0.05, max_detections=400
    )
    boxes, scores, labels = detections_of(ssd, PHOTO)
    best = np.flatnonzero(~np.isin(labels, (3, 7)) & (boxes[:, 2:] > boxes[:, :2]).all(axis=1))[:400]
    assert np.ptp(scores[best]) > 0.3
    assert np.mean(agreeing(boxes[best], scores[best], labels[best], found)) >= 0.97


@pytest.mark.slow
def test_what_a_training_script_wraps_the_weights_in_is_seen_through(checkpoint, tmp_path):
    weights = torch.load(checkpoint)
    extras = {"args": argparse.Namespace(out=Path("runs")), "best": np.float64(0.5), "epoch": 3}
    older = {
        key.replace("conv.0.0", "conv")
        .replace("blocks.0.0", "blocks.0")
        .replace("blocks.1.0", "blocks.1"): tensor
        for key, tensor in weights.items()
    }
    contents = [
        {"model": {f"module.{key}": tensor for key, tensor in weights.items()}, **extras},
        {"state_dict": {f"detector.model.{key}": tensor for key, tensor in older.items()}},
        peer(MOBILENET),
    ]
    frcnn.import_model(checkpoint, tmp_path / "bare.safetensors", preset=MOBILENET)
    for number, content in enumerate(contents):
        torch.save(content, tmp_path / "wrapped.pt")
        frcnn.import_model(
            tmp_path / "wrapped.pt", out := tmp_path / f"{number}.safetensors", preset=MOBILENET
        )
        torch.testing.assert_close(load_file(out), load_file(tmp_path / "bare.safetensors"), atol=0, rtol=0)


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("suffix", [".pth", ".pkl"])
def test_no_code_in_a_checkpoint_is_run(suffix, tmp_path):
    content = {"model": {"weight": np.ones(2, np.float32)}, "extra": Touching(tmp_path / "ran")}
    with (path := tmp_path / f"model{suffix}").open("wb") as file:
        (torch.save if suffix == ".pth" else pickle.dump)(content, file)
    with pytest.raises(frcnn.FrcnnError, match=path.name):
        frcnn.import_model(path, tmp_path / "m.safetensors")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_the_arrays_of_a_pickle_are_read_in_every_protocol(protocol, tmp_path):
    arrays = {"rows": np.arange(6, dtype=np.float32).reshape(2, 3), "columns": np.arange(6.0).reshape(2, 3).T}
    (tmp_path / "m.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "é"}, protocol))
    read = {key: tensor.tolist() for key, tensor in read_tensors(tmp_path / "m.pkl").items()}
    assert read == {f"model.{key}": tensor.tolist() for key, tensor in arrays.items()}


def test_a_layout_that_does_not_fit_names_its_keys(checkpoint, tmp_path):
    weights = torch.load(checkpoint)
    del weights["roi_heads.box_head.fc7.bias"]
    weights |= {
        "rpn.head.cls_logits.weight": torch.zeros(9, 256, 1, 1),
        "backbone.extra.weight": torch.zeros(1),
    }
    torch.save(weights, tmp_path / "odd.pth")
    with pytest.raises(
        frcnn.FrcnnError,
        match=r"lacks \S+fc7.bias; .*shapes: .*cls_logits.*place: backbone.extra.*anchors.ratios",
    ):
        frcnn.import_model(tmp_path / "odd.pth", tmp_path / "m.safetensors", preset=MOBILENET)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{checkpoint}", "--preset fasterrcnn_mobilenet_v3_large_fpn or"),
        ("{checkpoint} --preset resnet50_fpn", "is no resnet50_fpn"),
        ("{checkpoint} --preset 320-fpn --classes {two}", "has 3 classes besides background, but 2 names"),
        ("{two}", "two.txt is damaged, or is not a checkpoint"),
        ("{classifier}", "its keys are fc.weight"),
        ("gone.pth", "gone.pth does not exist"),
    ],
)
def test_a_mistake_gets_one_message(arguments, message, checkpoint, cli, tmp_path):
    (two := tmp_path / "two.txt").write_text("cat\ndog\n")
    torch.save({"fc.weight": torch.zeros(1)}, classifier := tmp_path / "classifier.pt")
    words = arguments.format(checkpoint=checkpoint, two=two, classifier=classifier).split()
    done = cli("import", *words, "--out", tmp_path / "m.safetensors")
    assert (done.status, done.err.count("error: ")) == (1, 1)
    assert message in done.err
    assert not (tmp_path / "m.safetensors").exists()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffcat \r\n\r\ntraffic light\r\nno\r\n"),
        ("a.csv", 'cat; "traffic light";no\n'),
        ("a.json", json.dumps({"no": 10, "cat": 1, "traffic light": 2})),
        (
            "a.json",
            json.dumps(
                {
                    "categories": [
                        {"id": n, "name": name} for n, name in ((7, "no"), (1, "cat"), (2, "traffic light"))
                    ]
                }
            ),
        ),
        ("a.txt", "['cat', 'traffic light', 'no']"),
        ("a.txt", "{1: 'cat', 2: 'traffic light',\n 3: 'no'}"),
        ("a.txt", "# my classes\n0: cat\n1: traffic light\n2: no\n"),
        ("a.txt", "3 no\n1 cat\n2 traffic light\n"),
        ("a.csv", 'ID,Name\n1,cat\n2,"traffic light"\n3,no\n'),
        ("a.csv", "class_name;id\ncat;0\ntraffic light;1\nno;2\n"),
        (
            "a.csv",
            'Our classes\n"id","name","note"\n"3.0","no",""\n,,\n"1.0","cat","x"\n"2.0","traffic light",""\n',
        ),
        ("a.csv", "name\tcolour\ncat\tred\ntraffic light\tblue\nno\tgrey\n"),
        ("a.csv", '"1","cat"\n"2","traffic light"\n"3","no"\n'),
        ("a.yaml", "names:\n  0: cat\n  1: traffic light\n  2: no\n"),
    ],
)
def test_class_names_are_read_as_people_write_them(name, text, tmp_path):
    (tmp_path / name).write_text(text, "utf-8", newline="")
    assert read_class_names(tmp_path / name) == ["cat", "traffic light", "no"]


def test_a_row_without_a_class_name_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("id,name\n1,cat\n2,\n")
    with pytest.raises(DatasetError, match=r"a\.csv, line 3 has no class name"):
        read_class_names(tmp_path / "a.csv")


@pytest.mark.parametrize("names", [["1 euro", "2 euro"], ["30 mph", "50 zone"], ["label", "0", "1"]])
def test_names_that_hold_numbers_are_no_numbering(names, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(names))
    assert read_class_names(tmp_path / "a.txt") == names


def test_roboflows_parent_category_is_no_class_and_the_names_are_shown(checkpoint, cli, tmp_path):
    categories = [
        {"id": number, "name": name, "supercategory": "pets" if number else "none"}
        for number, name in enumerate(["pets", "cat", "dog", "hen"])
    ]
    (names := tmp_path / "coco.json").write_text(json.dumps({"categories": categories}))
    out = tmp_path / "m.safetensors"
    done = cli("import", checkpoint, "--preset", MOBILENET, "--classes", names, "--out", out)
    assert "3 classes: cat, dog, hen" in done.err
    assert "320 to 640 pixels" in done.err
    assert "of frcnn already" in cli("import", out, "--out", tmp_path / "again.safetensors").err


@pytest.mark.parametrize("names", [["Background", "cat", "dog"], ["cat", "dog", "__bg__"]])
def test_background_does_not_make_up_for_a_missing_name(names, checkpoint, tmp_path):
    with pytest.raises(frcnn.FrcnnError, match="but 2 names were given: 'cat', 'dog'"):
        frcnn.import_model(checkpoint, tmp_path / "m.safetensors", preset=MOBILENET, classes=names)


def test_background_may_be_named_and_a_gap_is_no_class(checkpoint, tmp_path):
    names = ["__background__", "cat", "N/A", "dog"]
    frcnn.import_model(
        checkpoint, out := tmp_path / "m.safetensors", preset=MOBILENET, classes=names, settings=OUR_SIZE
    )
    found = frcnn.load(out, precision="float32").detect(PHOTO, 0.05, classes=["dog"])
    with torch.inference_mode():
        (theirs,) = peer(MOBILENET)([as_tensor(PHOTO)])
    assert found.classes == ("cat", "dog")
    assert found.scores[:5] == pytest.approx(theirs["scores"][theirs["labels"] == 3][:5].numpy(), abs=1e-3)


@pytest.mark.slow
def test_a_released_model_is_imported_on_first_use_with_the_names_of_coco(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("FRCNN_HOME", str(tmp_path / "frcnn"))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    downloaded = tmp_path / "hub/checkpoints" / Path(get_model_weights(FPN).COCO_V1.url).name
    torch.save(peer(FPN, 91).state_dict(), downloaded)
    classes = frcnn.load(FPN).classes
    assert (len(classes), classes[0], classes[11], classes[-1]) == (80, "person", "stop sign", "toothbrush")
    assert read_header(tmp_path / f"frcnn/{FPN}.safetensors").spec.backbone.norm_epsilon == 0
    downloaded.write_bytes(b"")
    assert frcnn.load(FPN).classes == classes


@pytest.mark.slow
def test_torchvisions_own_pixel_statistics_can_be_given(tmp_path, cli):
    statistics = {"image_mean": [0.2, 0.5, 0.7], "image_std": [0.5, 0.3, 0.1]}
    model = torchvision_model(MOBILENET, PHOTO, num_classes=4, **THEIR_SIZE, **statistics)
    torch.save(model.state_dict(), tmp_path / "in.pth")
    command = ["import", tmp_path / "in.pth", "--preset", MOBILENET, *as_options(OUR_SIZE), "--out"]
    assert "mean 0.485, 0.456, 0.406" in cli(*command, tmp_path / "usual.safetensors").err
    cli(
        *command,
        tmp_path / "given.safetensors",
        "--pixel-mean",
        "0.2,0.5,0.7",
        "--pixel-std",
        "[0.5, 0.3, 0.1]",
    )
    usual, given = (
        frcnn.load(tmp_path / f"{name}.safetensors", precision="float32") for name in ("usual", "given")
    )
    assert fraction_agreeing(model, given) >= 0.97
    assert not np.allclose(usual.detect(PHOTO, 0).scores[:5], given.detect(PHOTO, 0).scores[:5], atol=0.01)


def as_detectron2(weights, sizes, ratios, in_bgr):
    """torchvision's tensors under Detectron2's names, with its order of anchors, classes and channels."""
    renamed = {}
    for key, tensor in weights.items():
        for pattern, theirs in (
            (r"body\.layer(\d)", lambda match: f"bottom_up.res{int(match[1]) + 1}"),
            (r"body\.(conv1|bn1)", r"bottom_up.stem.\1"),
            (r"bn(\d)", r"conv\1.norm"),
            (r"downsample\.0", "shortcut"),
            (r"downsample\.1", "shortcut.norm"),
            (r"fpn\.inner_blocks\.(\d)\.0", lambda match: f"fpn_lateral{int(match[1]) + 2}"),
            (r"fpn\.layer_blocks\.(\d)\.0", lambda match: f"fpn_output{int(match[1]) + 2}"),
            (r"rpn\.head\.conv\.0\.0", "proposal_generator.rpn_head.conv"),
            (r"rpn\.head\.cls_logits", "proposal_generator.rpn_head.objectness_logits"),
            (r"rpn\.head\.bbox_pred", "proposal_generator.rpn_head.anchor_deltas"),
            (r"fc6", "fc1"),
            (r"fc7", "fc2"),
        ):
            key = re.sub(pattern, theirs, key)
        if "objectness_logits" in key or "anchor_deltas" in key:
            tensor = tensor.unflatten(0, (ratios, sizes, -1)).transpose(0, 1).flatten(0, 2)
        elif "cls_score" in key:
            tensor = torch.cat([tensor[1:], tensor[:1]])
        elif "bbox_pred" in key:
            tensor = tensor[4:]
        elif in_bgr and key.endswith("stem.conv1.weight"):
            tensor = tensor.flip(1)
        renamed[key] = tensor.contiguous().numpy()
    return renamed


@pytest.mark.slow
@pytest.mark.parametrize("order", ["BGR", "RGB"])
def test_a_file_in_detectron2s_layout_gives_the_detections_of_the_model_it_was_made_from(order, tmp_path):
    sizes = [(size, 1.5 * size) for size in (16, 32, 64, 128, 256)]
    # Detectron2's usual statistics, or others that have to be given.
    mean, std = ([123.675, 116.28, 103.53], [1, 1, 1]) if order == "BGR" else ([90, 100, 140], [50, 60, 70])
    model = torchvision_model(
        FPN,
        PHOTO,
        num_classes=4,
        rpn_anchor_generator=AnchorGenerator(sizes, [(0.5, 1, 2)] * 5),
        image_mean=np.divide(mean, 255).tolist(),
        image_std=np.divide(std, 255).tolist(),
        **THEIR_SIZE,
    )
    content = {"model": as_detectron2(model.state_dict(), 2, 3, order == "BGR"), "__author__": ""}
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(content, 2))
    # The weights come from torchvision, so the parts that hold none must behave as they do there.
    spec = TORCHVISION[FPN]
    settings = {"input": spec.input, "head.anchors": spec.head.anchors, "head.pooler": spec.head.pooler}
    settings |= {"backbone.stride_in_1x1": False, "head.anchors.sizes": sizes, **OUR_SIZE}
    pixels = {} if order == "BGR" else {"pixel_mean": mean, "pixel_std": std, "channel_order": "rgb"}
    out = tmp_path / "m.safetensors"
    frcnn.import_model(tmp_path / "model.pkl", out, classes=["1", "2", "3"], settings=settings, **pixels)
    assert fraction_agreeing(model, frcnn.load(out, device="cpu", precision="float32")) >= 0.97
    with pytest.raises(frcnn.FrcnnError, match="give --pixel-mean and --pixel-std too"):
        frcnn.import_model(tmp_path / "model.pkl", tmp_path / "other.safetensors", channel_order="RGB")
