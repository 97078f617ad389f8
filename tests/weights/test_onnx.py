import json
import logging
import re
import shutil
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image, ImageDraw

import frcnn
from frcnn.api import conversion
from frcnn.api.conversion import SAMPLE_PHOTO
from frcnn.config.changes import with_changes
from frcnn.config.spec import InputSpec
from frcnn.data.images import resized_pixels
from frcnn.inference.onnx_backend import OnnxBackend
from frcnn.model.network import Network
from frcnn.paper.presets import PAPER_PRESETS
from frcnn.structures.boxes import Size, iou
from frcnn.weights.model_file import save_model
from frcnn.weights.onnx import export as onnx_export
from frcnn.weights.onnx import int8 as onnx_int8
from frcnn.weights.onnx import tracing
from manual import names_from_the_manuals_example
from shapes import CLASSES, NARROW

FIXED_SIZE = Size(128, 96)  # as the model of `run` takes an image


@pytest.fixture(scope="module")
def exported(run, made_once):
    return made_once("model.onnx", lambda path: frcnn.export_model(run, path))


@pytest.fixture(scope="module")
def photo(shapes):
    return max(frcnn.read_dataset(shapes).split("test").samples, key=lambda sample: len(sample.objects)).path


@pytest.mark.parametrize("size", [(160, 120), (700, 330), (150, 400), (60, 45)])
def test_the_file_gives_the_models_detections_at_any_size(size, exported, detector, photo):
    image = Image.open(photo).resize(size)
    wanted, found = (model.detect(image, 0.02) for model in (detector, frcnn.load(exported)))
    assert len(wanted)
    assert found.names == wanted.names
    assert found.boxes == pytest.approx(wanted.boxes, abs=1)
    assert found.scores == pytest.approx(wanted.scores, abs=0.01)


@pytest.mark.parametrize("size", [Size(900, 300), Size(300, 900), Size(30, 40)])
def test_the_file_rounds_its_pixels_as_the_model_does(size):
    spec, image = InputSpec(504, size_divisor=14), Image.open(SAMPLE_PHOTO).resize(size)
    session = onnxruntime.InferenceSession(onnx_export._resizing(spec, ir_version=10).SerializeToString())
    resized = session.run(None, {"image": np.asarray(image)})[0][0]
    assert np.abs(resized - resized_pixels(image, spec.size_for(size))).mean() < 0.01


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (2, 3000)])
def test_an_image_of_any_shape_gives_a_result(size, exported):
    found = frcnn.load(exported).detect(Image.new("RGB", size), 0, classes=["disc"], max_detections=2)
    assert set(found.names) <= {"disc"}
    assert len(found) <= 2
    assert ((found.boxes >= 0) & (found.boxes <= [*size, *size])).all()


def test_the_small_install_runs_it_and_says_what_other_models_need(exported, photo, tmp_path):
    root = Path(__file__).parents[2]
    everything = set(tomllib.loads((root / "pyproject.toml").read_text())["project"]["dependencies"])
    small = set((root / "requirements-onnx.txt").read_text().splitlines()[1:])
    absent = {re.match(r"\w+", requirement)[0] for requirement in everything - small}
    assert absent == {"torch", "torchvision", "timm", "huggingface_hub", "safetensors"}
    hiding = f"import sys; sys.modules.update(dict.fromkeys({absent | {'onnx'}}))"
    program = f"{hiding}; import frcnn.cli; frcnn.cli.main()"

    def detect(*options):
        return subprocess.run(
            [sys.executable, "-c", program, "detect", photo, *options], capture_output=True, text=True
        )

    assert json.loads(detect("--model", exported, "--json", "--out", tmp_path / "drawn.jpg").stdout)[
        "detections"
    ]
    assert detect().stderr.startswith("error: this command needs torch")


@pytest.fixture(scope="module")
def fixed(run, made_once):
    return made_once("fixed.onnx", lambda path: frcnn.export_model(run, path, fixed=(2, *FIXED_SIZE[::-1])))


def test_a_fixed_file_has_no_shape_that_depends_on_the_image(fixed):
    session = onnxruntime.InferenceSession(fixed)
    # Its 40 proposals and 3 classes make fewer pairs than there may be rows.
    shapes = {entry.name: entry.shape for entry in session.get_inputs() + session.get_outputs()}
    assert shapes == {
        "images": [2, *FIXED_SIZE[::-1], 3],
        "boxes": [2, 120, 4],
        "scores": [2, 120],
        "labels": [2, 120],
    }
    assert not {"NonZero", "Shape", "If", "Loop"} & {node.op_type for node in onnx.load(fixed).graph.node}


def test_a_fixed_file_gives_each_image_of_its_batches_the_models_detections(fixed, detector, shapes):
    photos = [Image.open(sample.path) for sample in frcnn.read_dataset(shapes).split("test").samples[:3]]
    images = [photo.resize(FIXED_SIZE).resize([2 * side for side in FIXED_SIZE]) for photo in photos]
    for image, found in zip(images, frcnn.load(fixed).detect_many(images), strict=True):
        wanted = detector.detect(image)
        assert len(wanted) and found.names == wanted.names
        assert found.boxes == pytest.approx(wanted.boxes, abs=0.1)


def test_a_fixed_file_pads_an_image_of_another_shape(fixed, photo):
    image = Image.open(photo).resize(FIXED_SIZE)
    narrow = image.crop((0, 0, image.width - 40, image.height))
    padded = Image.new("RGB", FIXED_SIZE, (124, 116, 104))
    padded.paste(narrow)
    found, wanted = frcnn.load(fixed).detect_many([narrow, padded])
    assert len(found) and found.width == narrow.width
    assert found.boxes == pytest.approx(wanted.boxes.clip(0, narrow.size * 2), abs=1e-3)


@pytest.mark.parametrize("flags", ["480x640", "0x480x640", "1x8x640", "many", "1x480x640 --size=320"])
def test_a_wrong_fixed_shape_is_refused(flags, tmp_path, cli):
    done = cli("export", "--out", tmp_path / "model.onnx", "--fixed", *flags.split())
    assert done.status == 1 and "--fixed" in done.err


OPENVINO_PROGRAM = """
import json, sys
sys.modules["openvino_telemetry"] = None  # which would report each import
sys.path.append(sys.argv[1])
from manual import run_examples

fixed, exported, photo, scratch = sys.argv[2:]
example = run_examples(fixed, photo, scratch, "openvino")
model = example["openvino"].compile_model(exported, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
of_any_size = model(example["resized"])["boxes"]
print(json.dumps([example["labels"].tolist(), example["boxes"].tolist(), of_any_size.tolist()]))
"""


def test_openvino_runs_both_kinds_of_file(exported, fixed, detector, photo, tmp_path):
    """In a process of its own, since Ctrl-C hangs one that has loaded both OpenVINO and Triton."""
    image = Image.open(photo).resize(FIXED_SIZE)
    image.save(tmp_path / "photo.png")
    arguments = Path(__file__).parents[1] / "support", fixed, exported, tmp_path / "photo.png", tmp_path
    output = subprocess.check_output([sys.executable, "-c", OPENVINO_PROGRAM, *arguments])
    labels, of_fixed, of_any_size = map(np.array, json.loads(output))
    wanted = detector.detect(image, 0.5)
    assert len(wanted) and labels.tolist() == wanted.labels.tolist()
    assert of_fixed == pytest.approx(wanted.boxes, abs=0.1)
    assert of_any_size == pytest.approx(detector.detect(image).boxes, abs=0.1)


def test_the_manuals_example_runs_on_the_file_alone(exported, detector, photo, tmp_path):
    assert names_from_the_manuals_example(exported, photo, tmp_path) == detector.detect(photo).names


def test_the_file_counts_a_crowd_past_its_proposals_as_the_model_does(run, tmp_path, caplog):
    crowd = Image.new("RGB", (16 * 40, 16 * 40), "#222")
    for x, y in np.ndindex(16, 16):
        ImageDraw.Draw(crowd).ellipse((40 * x + 4, 40 * y + 4, 40 * x + 35, 40 * y + 35), "white")
    frcnn.export_model(run, tmp_path / "crowd.onnx", size=640)
    # The model has 40 proposals, and each object would take several.
    counts = [
        len(model.detect(crowd)) for model in (frcnn.load(run, size=640), frcnn.load(tmp_path / "crowd.onnx"))
    ]
    assert counts == pytest.approx([256, 256], rel=0.1)
    capped = frcnn.load(run, size=640, settings={"head.rpn.post_nms_top_k": 30})
    assert len(capped.propose(crowd)) == 30
    assert "are sure to cover" not in caplog.text
    capped.detect(crowd)
    assert "more objects than 30 proposals are sure to cover" in caplog.text
    assert len(frcnn.load(tmp_path / "crowd.onnx").detect(crowd, 0)) > 1000


def test_a_threshold_that_is_given_to_the_file_only_cuts_its_list_short(exported, photo):
    session, image = onnxruntime.InferenceSession(exported), {"image": np.asarray(Image.open(photo))}
    boxes, scores, _ = session.run(None, image | {"score_threshold": np.array(0, np.float32)})
    best, *_ = session.run(None, image | {"score_threshold": np.array(0.3, np.float32)})
    assert 0 < len(best) < len(boxes)
    assert best == pytest.approx(boxes[scores >= 0.3], abs=1e-3)
    nothing = session.run(None, image | {"score_threshold": np.array(2, np.float32)})
    assert [output.shape for output in nothing] == [(0, 4), (0,), (0,)]


@pytest.mark.slow
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_the_files_gelu_is_pytorchs(approximate):
    x, gelu = torch.linspace(-5, 5, 21), torch.nn.GELU(approximate).eval()
    table = {torch.ops.aten.gelu.default: tracing._gelu}
    (found,) = torch.onnx.export(gelu, (x,), opset_version=18, custom_translation_table=table)(x)
    torch.testing.assert_close(found, gelu(x))


def test_the_best_thresholds_travel_with_the_file(exported, detector, photo):
    in_onnx = frcnn.load(exported)
    assert tuple(in_onnx.best_thresholds) == CLASSES
    assert in_onnx.best_thresholds == detector.best_thresholds
    assert in_onnx.detect(photo, "best").names == detector.detect(photo, "best").names


def test_the_file_names_its_classes_and_no_path(exported):
    properties = {entry.key: entry.value for entry in onnx.load(exported).metadata_props}
    assert tuple(json.loads(properties["classes"])) == CLASSES
    assert str(Path(frcnn.__file__).parent).encode() not in exported.read_bytes()


@pytest.mark.slow
def test_the_papers_design_exports_too(tmp_path):
    torch.manual_seed(0)
    network = Network(with_changes(PAPER_PRESETS["zf"], NARROW).model, CLASSES)
    rpn = network.head.proposal_source
    for layer in (*rpn.convolutions, *rpn.output_layers(), *network.head.class_layers()):
        torch.nn.init.normal_(layer.weight, std=0.1)
    save_model(network, tmp_path / "zf.safetensors")
    frcnn.export_model(tmp_path / "zf.safetensors", tmp_path / "zf.onnx")
    wanted, found = (
        frcnn.load(tmp_path / name, precision="float32").detect(SAMPLE_PHOTO, 0)[:5]
        for name in ("zf.safetensors", "zf.onnx")
    )
    assert np.allclose(found.boxes, wanted.boxes, atol=1)


def test_the_file_resizes_with_its_channels_first_as_onnx_runtime_on_cuda_needs():
    graph = onnx.shape_inference.infer_shapes(onnx_export._resizing(InputSpec(), ir_version=10)).graph
    (resize,) = (node for node in graph.node if node.op_type == "Resize")
    (source,) = (value for value in graph.value_info if value.name == resize.input[0])
    assert [side.dim_value for side in source.type.tensor_type.shape.dim[:2]] == [1, 3]


def test_the_device_that_is_reported_is_the_one_that_the_session_got(exported, monkeypatch, capsys):
    # The provider is listed, as it is where CUDA's libraries are missing, but it cannot start.
    listed = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: listed)
    real = onnxruntime.InferenceSession
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda path, options, _: real(path, options, listed[1:])
    )
    frcnn.load(exported)
    assert "Running on cpu" in capsys.readouterr().err
    with pytest.raises(frcnn.FrcnnError, match="could not start on cuda"):
        frcnn.load(exported, device="cuda")


def test_the_file_lists_its_operator_set_once_as_the_quantiser_needs(exported):
    assert [(opset.domain, opset.version) for opset in onnx.load(exported).opset_import] == [("", 18)]


@pytest.mark.slow
def test_int8_shrinks_the_built_in_model_and_keeps_what_it_finds(tmp_path, caplog):
    frcnn.export_model(None, path := tmp_path / "int8.onnx", size=224, int8=True)
    wanted, found = (
        model.detect(SAMPLE_PHOTO) for model in (frcnn.load(size=224, precision="float32"), frcnn.load(path))
    )
    assert found.names == wanted.names == ["person"]
    assert iou(found.boxes, wanted.boxes) > 0.9
    assert path.stat().st_size < 4 * 22e6 / 2  # its backbone alone has 22 million weights, of four bytes each
    assert "gains little" not in caplog.text


def test_int8_says_that_it_does_nothing_for_convolutions_without_data(tmp_path, caplog):
    weight = onnx.numpy_helper.from_array(np.ones((64, 64, 3, 3), np.float32), "weight")
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 18]>
        one (float[1, 64, 3, 3] x) => (float[1, 64, 1, 1] y) { y = Conv(x, weight) }"""
    )
    model.graph.initializer.append(weight)
    onnx.save(model, path := tmp_path / "convolution.onnx")
    onnx_int8.quantise(path, [], InputSpec())
    assert re.search("--int8 gains little.*give --data", caplog.text)


def test_quantising_leaves_the_root_logger_alone(exported, tmp_path, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    onnx_int8.quantise(Path(shutil.copy(exported, tmp_path)), [], InputSpec())
    assert not logging.root.handlers  # one there would print each later warning again


def test_a_tiled_file_is_timed_in_tiles_and_data_of_other_classes_is_not_scored(
    run, few_shapes, tmp_path, monkeypatch, cli
):
    timed, report_time = [], conversion._report_time

    def watched(detector, *rest):
        timed.append(detector._tile)
        report_time(detector, *rest)

    monkeypatch.setattr(conversion, "_report_time", watched)
    frcnn.write_dataset(
        replace(frcnn.read_dataset(few_shapes), classes=tuple("abc")), tmp_path / "abc", "coco"
    )
    options = ("--set", "input.tile=64", "--data", tmp_path / "abc", "--out", tmp_path / "tiled.onnx")
    done = cli("export", "--model", run, "--fixed=1x64x64", *options)
    said = " ".join(done.err.split())
    assert (done.status, timed) == (0, [64])
    assert "in tiles of 64" in said
    assert "the file is not scored" in said


@pytest.mark.slow
def test_int8_calibrates_the_heavy_convolutions_on_readable_training_photos(tmp_path, cli):
    photo, data, path = Image.open(SAMPLE_PHOTO), tmp_path / "data", tmp_path / "int8.onnx"
    data.mkdir()
    photo.save(data / "scored.jpg")
    photo.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(data / "mirrored.jpg")
    photo.resize((400, 300)).save(data / "squat.jpg")
    (data / "cut.jpg").write_bytes(b"")
    splits = {"scored": "test", "mirrored": "train", "squat": "train", "cut": "train"}
    rows = [f"{stem}.jpg,person,20,15,365,290,{split}" for stem, split in splits.items()]
    (data / "labels.csv").write_text("\n".join(["image,class,x1,y1,x2,y2,split", *rows]))

    said = cli("export", "--model", "builtin-fast", "--int8", "--data", data, "--out", path).err
    # On each of three levels, the FPN has one, and so have the head's towers for classes and for boxes.
    assert "Calibrated 9 convolutions on 2 photos." in said
    assert "cut.jpg" in said
    weights = [tensor for tensor in onnx.load(path).graph.initializer if tensor.dims == [96, 96, 3, 3]]
    assert {tensor.data_type for tensor in weights} == {onnx.TensorProto.INT8}
    wanted, found = (frcnn.load(model, device="cpu").detect(photo) for model in ("builtin-fast", path))
    assert found.names == wanted.names == ["person"]
    assert iou(found.boxes, wanted.boxes) > 0.9


def test_a_tiled_model_is_calibrated_on_tiles(tmp_path):
    photo = np.random.default_rng(0).integers(0, 256, (64, 128, 3), np.uint8)
    Image.fromarray(photo).save(tmp_path / "a.png")
    inputs = onnx_int8.calibration_inputs([tmp_path / "a.png"], InputSpec(tile=64))
    tiles = [photo[:, :64], photo[:, 32:96], photo[:, 64:], photo]  # the last is for large objects
    assert {pixels.tobytes() for pixels in inputs} == {tile.tobytes() for tile in tiles}


def test_an_export_that_differs_is_not_kept(exported, tmp_path, monkeypatch):
    monkeypatch.setattr(
        onnx_export, "write_onnx", lambda _, path, fixed: path.write_bytes(exported.read_bytes())
    )
    with pytest.raises(frcnn.FrcnnError, match="was not written"):
        frcnn.export_model(Path(__file__).parents[1] / "stored/format-1.safetensors", tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_an_export_that_gives_two_thirds_of_the_detections_is_not_kept(run, exported, tmp_path, monkeypatch):
    detect = OnnxBackend.detect

    def losing_a_third(*given):
        return [found[np.arange(len(found)) % 3 > 0] for found in detect(*given)]

    monkeypatch.setattr(
        onnx_export, "write_onnx", lambda _, path, fixed: path.write_bytes(exported.read_bytes())
    )
    frcnn.export_model(run, tmp_path / "right.onnx")
    monkeypatch.setattr(OnnxBackend, "detect", losing_a_third)
    with pytest.raises(frcnn.FrcnnError, match="was not written"):
        frcnn.export_model(run, tmp_path / "wrong.onnx")


def test_the_int8_file_itself_is_checked(run, exported, tmp_path, monkeypatch):
    def ruining(path, *_):
        model = onnx.load(path)
        for tensor in (tensor for tensor in model.graph.initializer if len(tensor.dims) == 2):
            tensor.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(tensor), tensor.name))
        onnx.save(model, path)

    monkeypatch.setattr(
        onnx_export, "write_onnx", lambda _, path, fixed: path.write_bytes(exported.read_bytes())
    )
    monkeypatch.setattr(onnx_int8, "quantise", ruining)
    with pytest.raises(frcnn.FrcnnError, match="without --int8"):
        frcnn.export_model(run, tmp_path / "model.onnx", int8=True)


def test_a_file_that_is_not_ours_is_refused_by_name(exported, tmp_path):
    model = onnx.load(exported)
    del model.metadata_props[:]
    onnx.save(model, tmp_path / "foreign.onnx")
    (tmp_path / "cut.onnx").write_bytes(exported.read_bytes()[:999])
    for name, cause in {"foreign": "not a model that", "cut": "damaged", "gone": "not exist"}.items():
        with pytest.raises(frcnn.FrcnnError, match=f"{name}.onnx .*{cause}"):
            frcnn.load(tmp_path / f"{name}.onnx")
    with pytest.raises(frcnn.FrcnnError, match="fixed when it was exported"):
        frcnn.load(exported, size=256)
