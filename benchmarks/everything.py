"""Time every feature through every interface, on a small input and on ten times as much, beside a peer.

python benchmarks/everything.py DATA --yolo WEIGHTS --out DIR [--only PATTERN]

DATA is a dataset of everyday photos, such as VOC 2007. The peers need `pip install '.[benchmarks]'`, and
Ultralytics, which is under the AGPL. DIR keeps the inputs and the models for the next time.
"""

import argparse
import http.client
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import av
import torch
from PIL import Image

import frcnn
import peer_jobs as peer
import scoring
from frcnn.api.models import open_network
from frcnn.config.changes import with_changes
from frcnn.config.presets import KEYPOINTS, MASKS, ROTATED
from frcnn.model.network import Network
from frcnn.utils.console import console
from frcnn.weights.model_file import save_model

SCALES = (1, 10)
FAST_SIZE = 352
WORDS = "person,car,dog,chair,bottle"
POINTS = {KEYPOINTS: True, "head.keypoint_head.names": tuple("abcdefghijklmnopq")}
BRANCHES = {
    "masks": ({MASKS: True}, "seg"),
    "rotated boxes": ({ROTATED: True}, "obb"),
    "keypoints": (POINTS, "pose"),
}
ENVIRONMENT = os.environ | {"YOLO_OFFLINE": "true"}  # as it is before Ultralytics limits the threads


class Row(NamedTuple):
    name: str
    peer: str
    ours: Callable
    """Takes the scale of the input."""
    theirs: Callable
    scales: tuple = SCALES


class Inputs:
    """Each file is made once."""

    def __init__(self, data, weights, folder):
        self.dataset = frcnn.read_dataset(data).shuffled(0)
        self.weights = weights
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def prepare(self):
        """The inputs that would otherwise be made while a job is timed."""
        for scale in SCALES:
            for count in (1, 2, 6):
                self.photos(count * scale)
            self.mosaic(scale)
            self.video(20 * scale)
            self.detections(100 * scale)
            self.generated("bbox", scale)
            self.generated("segm", scale)

    def _made(self, name, make):
        if not (path := self.folder / name).exists():
            make(path)
        return path

    def photos(self, count):
        def make(folder):
            folder.mkdir()
            for sample in self.dataset.samples[:count]:
                shutil.copy(sample.path, folder)

        return self._made(f"photos-{count}", make)

    def mosaic(self, scale):
        """One image of 7 tiles, or of 70."""

        def make(folder):
            mosaic = Image.new("RGB", (4 * peer.TILE, (1 + scale) * peer.TILE // 2))
            places = [(x, y) for y in range(0, mosaic.height, 320) for x in range(0, mosaic.width, 427)]
            for sample, place in zip(self.dataset.samples, places, strict=False):
                mosaic.paste(Image.open(sample.path).resize((427, 320)), place)
            folder.mkdir()
            mosaic.save(folder / "mosaic.jpg")

        return self._made(f"mosaic-{scale}", make)

    def video(self, frames):
        """A camera that pans across photos, at 1280 by 720 pixels."""

        def make(path):
            scene = Image.open(self.mosaic(10) / "mosaic.jpg")
            with av.open(path, "w") as file:
                stream = file.add_stream("h264", 25, width=1280, height=720)
                for frame in range(frames):
                    view = scene.crop((2 * frame, frame, 2 * frame + 640, frame + 360)).resize((1280, 720))
                    file.mux(stream.encode(av.VideoFrame.from_image(view)))
                file.mux(stream.encode())

        return self._made(f"video-{frames}.mp4", make)

    def labelled(self, count):
        def make(folder):
            shutil.copytree(self.photos(count), folder)
            content = {"images": [], "annotations": []}
            content["categories"] = [
                {"id": n, "name": name} for n, name in enumerate(self.dataset.classes, 1)
            ]
            for number, image in enumerate(self.dataset.with_samples(self.dataset.samples[:count])):
                width, height = Image.open(image.path).size
                content["images"].append(
                    {"id": number, "file_name": image.path.name, "width": width, "height": height}
                )
                for label, (x1, y1, x2, y2) in zip(image.labels.tolist(), image.boxes.tolist(), strict=True):
                    entry = {
                        "id": len(content["annotations"]) + 1,
                        "image_id": number,
                        "category_id": label + 1,
                    }
                    entry |= {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
                    content["annotations"].append(entry)
            (folder / "labels.json").write_text(json.dumps(content))

        return self._made(f"labelled-{count}", make)

    def detections(self, count):
        """Each object twenty times, ever further off and less likely."""

        def make(path):
            objects = json.loads((self.labelled(count) / "labels.json").read_text())["annotations"]
            entries = [
                {
                    "image_id": one["image_id"],
                    "category_id": one["category_id"],
                    "score": 1 / (step + one["id"] % 7),
                }
                | {"bbox": [value + 3 * step for value in one["bbox"]]}
                for one in objects
                for step in range(1, 21)
            ]
            path.write_text(json.dumps(entries))

        return self._made(f"detections-{count}.json", make)

    def generated(self, iou_type, scale):
        truth = self.folder / f"truth-{iou_type}-{scale}.json"
        make = partial(scoring.write_files, truth, scale=scale / 10, iou_type=iou_type)
        return truth, self._made(f"found-{iou_type}-{scale}.json", make)

    def with_branch(self, feature):
        """`builtin-fast` with an untrained branch, which takes as long as a trained one."""

        def make(path):
            trained = open_network("builtin-fast")
            network = Network(with_changes(trained.spec, BRANCHES[feature][0]), trained.classes)
            network.load_state_dict(trained.state_dict(), strict=False)
            network.calibration = trained.calibration
            save_model(network, path)

        return self._made(f"{BRANCHES[feature][1]}.safetensors", make)

    def yolo(self, task=None):
        """The same for YOLOv8n."""

        def make(path):
            from ultralytics import YOLO

            design = YOLO(f"yolov8n-{task}.yaml")
            network = type(design.model)(design.model.yaml, nc=80, verbose=False)
            network.load(YOLO(self.weights).model, verbose=False)
            torch.save({"model": network, "train_args": {"task": design.task}}, path)

        return self._made(f"yolo-{task}.pt", make if task else partial(shutil.copy, self.weights))

    def onnx(self, model, masks=None):
        return self._made(f"{Path(model).stem}-{masks}.onnx", partial(frcnn.export_model, model, masks=masks))

    def yolo_onnx(self, weights):
        return self._made(f"{weights.stem}.onnx", lambda _: peer.yolo_export(weights, FAST_SIZE))

    def fresh(self, name):
        return Path(tempfile.mkdtemp(dir=self._made("outputs", Path.mkdir)), name)


def process(*arguments):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], env=ENVIRONMENT, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{arguments} failed: {done.stderr}")


command = partial(process, "-m", "frcnn")


def peer_process(job, *arguments):
    process(peer.__file__, job.__name__, *arguments)


@contextmanager
def server(flags):
    """Gives a function that sends a folder's photos, one after another."""
    arguments = [sys.executable, "-m", "frcnn", "serve", "--port=0", *flags]
    with subprocess.Popen(arguments, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as running:
        try:
            port = next(line for line in running.stderr if line.startswith("Serving")).rpartition(":")[2]

            def send(folder):
                connection = http.client.HTTPConnection("127.0.0.1", int(port))
                for photo in folder.iterdir():
                    connection.request("POST", "/detect", photo.read_bytes())
                    assert "detections" in json.load(connection.getresponse())

            yield send
        finally:
            running.terminate()


def as_flags(options):
    return [
        f"--{'model' if name == 'path' else name}={value}".replace("=True", "")
        for name, value in options.items()
    ]


def detection_rows(feature, inputs, options, folder_of, peer_name, job, *arguments):
    """One feature of photos through each interface. `job` takes `arguments` and then a folder."""
    load = cache(frcnn.load)

    def in_python(**changes):
        return lambda n: list(load(**options | changes).detect_many(sorted(folder_of(n).iterdir())))

    def theirs(n):
        job(*arguments, folder_of(n))

    yield Row(
        f"{feature}, command",
        peer_name,
        lambda n: command("detect", folder_of(n), "--json", *as_flags(options)),
        lambda n: peer_process(job, *arguments, folder_of(n)),
    )
    yield Row(f"{feature}, Python", peer_name, in_python(), theirs)
    with server(as_flags(options)) as send:
        yield Row(f"{feature}, server", peer_name, lambda n: send(folder_of(n)), theirs)
    if "path" in options:
        yield Row(
            f"{feature}, ONNX",
            peer_name,
            in_python(path=inputs.onnx(options["path"], options.get("masks"))),
            lambda n: job(inputs.yolo_onnx(arguments[0]), *arguments[1:], folder_of(n)),
        )


def video_rows(feature, inputs):
    track = feature == "Tracking"
    method = "track" if track else "predict"
    load = cache(frcnn.load)

    def in_python(model):
        return lambda n: list(load(model).detect_video(inputs.video(20 * n), track=track))

    def theirs(weights, run=peer.yolo):
        return lambda n: run(weights, FAST_SIZE, inputs.video(20 * n), method)

    yield Row(
        f"{feature}, command",
        "YOLOv8n",
        lambda n: command(
            "detect", inputs.video(20 * n), "--json", "--model=builtin-fast", *["--track"] * track
        ),
        theirs(inputs.yolo(), partial(peer_process, peer.yolo)),
    )
    yield Row(f"{feature}, Python", "YOLOv8n", in_python("builtin-fast"), theirs(inputs.yolo()))
    yield Row(
        f"{feature}, ONNX",
        "YOLOv8n",
        in_python(inputs.onnx("builtin-fast")),
        theirs(inputs.yolo_onnx(inputs.yolo())),
    )


def tool_rows(feature, peer_name, words_of, function, job, arguments_of, scales=SCALES):
    """A tool that is a command and a function."""
    yield Row(
        f"{feature}, command",
        peer_name,
        lambda n: command(*words_of(n)),
        lambda n: peer_process(job, *arguments_of(n)),
        scales,
    )
    yield Row(f"{feature}, Python", peer_name, function, lambda n: job(*arguments_of(n)), scales)


def features(inputs):
    """For each feature, a function that gives its rows."""
    fast = {"path": "builtin-fast"}

    def of_photos(name, options, count, task=None, size=FAST_SIZE):
        peer_name = "YOLOv8n" + f"-{task}" * bool(task) + " at 640" * (size == 640)
        arguments = peer_name, peer.yolo, inputs.yolo(task), size
        return detection_rows(name, inputs, options, lambda n: inputs.photos(count * n), *arguments)

    def with_branch(name):
        feature = name.lower()
        return of_photos(name, {"path": inputs.with_branch(feature)}, 6, BRANCHES[feature][1])

    def of_scoring(iou_type, name):
        files = partial(inputs.generated, iou_type)
        return tool_rows(
            name,
            "hotcoco",
            lambda n: ["evaluate", files(n)[0], "--detections", files(n)[1], "--iou-type", iou_type],
            lambda n: frcnn.evaluate(*files(n), iou_type=iou_type),
            peer.hotcoco,
            lambda n: [*files(n), iou_type],
        )

    def data(n):
        return inputs.labelled(100 * n)

    def found(n):
        return inputs.detections(100 * n)

    return {
        "Boxes by builtin": lambda name: of_photos(name, {"path": "builtin"}, 2, size=640),
        "Masks by builtin": lambda name: of_photos(name, {"path": "builtin", "masks": True}, 2, "seg", 640),
        "Boxes": lambda name: of_photos(name, fast, 6),
        **dict.fromkeys(map(str.capitalize, BRANCHES), with_branch),
        "Tiles": lambda name: detection_rows(
            name,
            inputs,
            fast | {"tile": peer.TILE},
            inputs.mosaic,
            "YOLOv8n",
            peer.yolo_on_tiles,
            inputs.yolo(),
            FAST_SIZE,
        ),
        **dict.fromkeys(("Video", "Tracking"), partial(video_rows, inputs=inputs)),
        "Words": lambda name: detection_rows(
            name, inputs, {"words": WORDS}, inputs.photos, "transformers", peer.owl, WORDS
        ),
        "Scoring boxes": partial(of_scoring, "bbox"),
        "Scoring masks": partial(of_scoring, "segm"),
        "The report": lambda name: tool_rows(
            name,
            "hotcoco and a plot",
            lambda n: [
                "evaluate",
                data(n),
                "--detections",
                found(n),
                "--report",
                inputs.fresh("report.html"),
            ],
            lambda n: frcnn.evaluate(data(n), found(n), report=inputs.fresh("report.html")),
            peer.report,
            lambda n: [data(n), found(n)],
        ),
        "Check": lambda name: tool_rows(
            name,
            "decoding the photos",
            lambda n: ["data", "check", data(n)],
            lambda n: frcnn.check_dataset(data(n)),
            peer.decode,
            lambda n: [data(n)],
        ),
        "Convert": lambda name: tool_rows(
            name,
            "Ultralytics",
            lambda n: ["data", "convert", data(n), "--to=yolo", "--out", inputs.fresh("yolo")],
            lambda n: frcnn.write_dataset(data(n), inputs.fresh("yolo"), "yolo"),
            peer.convert,
            lambda n: [data(n), inputs.fresh("yolo")],
        ),
        "Export": lambda name: tool_rows(
            name,
            "YOLOv8n",
            lambda _: ["export", "--model=builtin-fast", "--out", inputs.fresh("model.onnx")],
            lambda _: frcnn.export_model("builtin-fast", inputs.fresh("model.onnx")),
            peer.yolo_export,
            lambda _: [inputs.yolo(), FAST_SIZE],
            scales=(1,),
        ),
    }


def seconds(job, scale):
    started = time.perf_counter()
    job(scale)
    return time.perf_counter() - started


def measured(row):
    """Ours and the peer's seconds at each scale. In Python, a first call loads the models."""
    if not row.name.endswith("command") and len(row.scales) > 1:
        row.ours(1)
        row.theirs(1)
    return [(seconds(row.ours, scale), seconds(row.theirs, scale)) for scale in row.scales]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--yolo", required=True, help="the peer's weights")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", default="", help="a regular expression for the features")
    options = parser.parse_args()
    console.quiet = True
    logging.disable(logging.WARNING)
    inputs = Inputs(options.data, options.yolo, options.out)
    inputs.prepare()
    print(f"| Job | Peer | Small | Ratio | Ten times that | Ratio | Growth |\n{'| --- ' * 7}|")
    for feature, rows in features(inputs).items():
        for row in rows(feature) if re.search(options.only, feature) else ():
            times = measured(row)
            cells = [f"{ours:.2f} s | {ours / theirs:.2f}" for ours, theirs in times]
            cells.append(f"{times[1][0] / times[0][0]:.1f}" if len(times) > 1 else "| |")
            print(f"| {row.name} | {row.peer} | {' | '.join(cells)} |", flush=True)
    shutil.rmtree(inputs.fresh("").parent)


if __name__ == "__main__":
    main()
