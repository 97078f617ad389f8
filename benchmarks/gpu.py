"""Time frcnn and torchvision on a GPU, each at its best settings, and then run the CUDA tests.

python benchmarks/gpu.py [--device cuda] [--photos 64] [--repeats 20]

Nothing is downloaded. The ResNet-50 FPN has the same random weights in both libraries, `builtin` has its own
heads on a random backbone, and `vgg16` is random throughout. Weights change only how long NMS takes.
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torchvision.io import decode_image, decode_jpeg, read_file

import frcnn
from frcnn.api.conversion import SAMPLE_PHOTO
from frcnn.api.models import as_detector
from frcnn.config.changes import with_changes
from frcnn.config.presets import MASKS, preset_named
from frcnn.config.recipe import Augmentation, Recipe
from frcnn.data.dataset import Sample
from frcnn.data.objects import make_objects
from frcnn.model.network import Network
from frcnn.model.runtime import Runtime
from frcnn.structures.boxes import Size
from frcnn.training.budget import Budget
from frcnn.training.card_trainer import CardTrainer, suits_card_trainer
from frcnn.training.data.loading import Loader
from frcnn.training.data.views import ViewKey, Views
from frcnn.training.trainer import State, Trainer
from frcnn.weights.model_file import load_model, read_header, read_tensors
from frcnn.weights.sources import model_path
from peers import agreeing, torchvision_model

SHAPES = [(4, 3), (4, 3), (3, 2), (3, 4), (16, 9), (1, 1), (4, 3), (2, 3)]
LONG_SIDES = {"small": 640, "large": 4000}
BOXES = torch.tensor([[0.1, 0.1, 0.5, 0.9], [0.4, 0.3, 0.9, 0.8], [0.7, 0.1, 0.8, 0.25]])  # shares of a photo
BATCH = 8
TRAINING_BATCH = 2
WARMING_CALLS = 6  # frcnn captures a graph at a shape's fourth call, and checks it once more
WANTED = {"threshold": 0.05, "max_detections": 100}  # which are torchvision's


def write_photos(folder, long_side, count):
    """JPEG files of several shapes, each of which is a different crop."""
    folder.mkdir()
    photo = Image.open(SAMPLE_PHOTO).convert("RGB")

    def write(number):
        shape = SHAPES[number % len(SHAPES)]
        size = [round(long_side * side / max(shape)) for side in shape]
        path = folder / f"{number}.jpg"
        photo.resize(size, box=(number % 100, 0, *photo.size)).save(path, quality=90)
        return path

    with ThreadPoolExecutor() as pool:
        return list(pool.map(write, range(count)))


class Bench:
    def __init__(self, options, scratch):
        self.device = Runtime.choose(options.device).device
        self.on_card = self.device.type == "cuda"
        self.repeats = options.repeats
        self.photos = {
            name: write_photos(scratch / name, side, options.photos) for name, side in LONG_SIDES.items()
        }
        self.peer = torchvision_model("fasterrcnn_resnet50_fpn", Image.open(self.photos["small"][0]))
        torch.save(self.peer.state_dict(), scratch / "peer.pth")
        self.imported = scratch / "imported.safetensors"
        frcnn.import_model(scratch / "peer.pth", self.imported)
        self.peer.to(self.device, memory_format=torch.channels_last)
        self.mixed = "bfloat16" if not self.on_card or torch.cuda.is_bf16_supported() else "float16"

    def seconds(self, job, repeats, warming_calls=WARMING_CALLS):
        """The mean time of a job, in the median of three rounds. Only a round's end waits for the card."""
        rounds = []
        for count in (warming_calls if self.on_card else 1, *[repeats] * (3 if self.on_card else 1)):
            started = time.perf_counter()
            for _ in range(count):
                job()
            if self.on_card:
                torch.cuda.synchronize(self.device)
            rounds.append((time.perf_counter() - started) / count)
        return statistics.median(rounds[1:])

    def peak_gigabytes(self):
        """Since the last call. It is what PyTorch has reserved, which includes the graphs' memory."""
        if not self.on_card:
            return 0
        peak = torch.cuda.max_memory_reserved(self.device) / 1e9
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)
        return peak

    @contextmanager
    def peers_precision(self, precision):
        """torchvision gets TF32 in its matrix products too, which is not PyTorch's default."""
        torch.set_float32_matmul_precision("high")
        with torch.autocast(self.device.type, getattr(torch, self.mixed), enabled=precision != "float32"):
            yield
        torch.set_float32_matmul_precision("highest")

    @torch.inference_mode()
    def peer_detects(self, paths, precision, decodes_on_card):
        with ThreadPoolExecutor() as pool, self.peers_precision(precision):
            ahead = (pool.map if len(paths) > 1 else map)(
                read_file if decodes_on_card else decode_image, paths
            )
            while batch := list(itertools.islice(ahead, BATCH)):
                images = decode_jpeg(batch, device=self.device) if decodes_on_card else batch
                for found in self.peer([image.to(self.device) / 255 for image in images]):
                    found["boxes"].cpu()

    def networks(self):
        yield "the same model", load_model(self.imported)
        header = read_header(model_path("builtin"))
        for name, masks in (("builtin", False), ("builtin, with masks", True)):
            network = Network(with_changes(header.spec, {MASKS: masks}), header.classes)
            network.load_state_dict(read_tensors(model_path("builtin")), strict=False)
            network.calibration = header.calibration
            yield name, network
        yield "builtin-fast", load_model(model_path("builtin-fast"))
        yield "vgg16", Network(preset_named("vgg16").model, header.classes)

    def detection_row(self, name, detect):
        cells = []
        for paths in self.photos.values():
            cells.append(f"{1000 * self.seconds(partial(detect, paths[:1]), self.repeats):.1f}")
            cells.append(f"{len(paths) / self.seconds(partial(detect, paths), 1):.0f}")
        print(f"| {name} | {' | '.join(cells)} | {self.peak_gigabytes():.1f} |", flush=True)

    def detection(self):
        print("| Detection | Small, ms | Small, a second | Large, ms | Large, a second | Peak GB |")
        print("| --- " * 6 + "|")
        for precision, on_card in itertools.product(("float32", self.mixed), {False, self.on_card}):
            name = f"torchvision, {precision}, decoded on the {'card' if on_card else 'host'}"
            self.detection_row(name, partial(self.peer_detects, precision=precision, decodes_on_card=on_card))
        for name, network in self.networks():
            for precision in ("float32", self.mixed) if name == "the same model" else (self.mixed,):
                detector = as_detector(deepcopy(network), Runtime.choose(str(self.device), precision))
                wanted = WANTED if name in ("the same model", "vgg16") else {}
                self.detection_row(
                    f"frcnn, {name}, {precision}",
                    lambda paths, detector=detector, wanted=wanted: list(
                        detector.detect_many(paths, **wanted)
                    ),
                )
                del detector

    def agreement(self):
        """In true float32 on both sides. The photos come often enough for frcnn's graphs to answer."""
        paths = self.photos["small"][: len(SHAPES)]
        detector = frcnn.load(self.imported, device=str(self.device), precision="float32")
        for _ in range(WARMING_CALLS if self.on_card else 1):
            results = list(detector.detect_many(paths, **WANTED))
        same = []
        with torch.inference_mode(), Runtime.choose(str(self.device), "float32").true_float32():
            for path, found in zip(paths, results, strict=True):
                (theirs,) = self.peer([decode_image(path).to(self.device) / 255])
                same += agreeing(*(theirs[key].cpu().numpy() for key in ("boxes", "scores", "labels")), found)
        print(
            f"\nOf torchvision's {len(same)} boxes, frcnn has {statistics.mean(same):.1%} too, in float32.\n"
        )

    def peers_step(self, paths, precision):
        peer = deepcopy(self.peer).train()
        for name, module in peer.named_modules():
            if isinstance(module, torch.nn.BatchNorm2d) or name.endswith(("body.conv1", "body.layer1")):
                module.eval().requires_grad_(False)
        weights = [weight for weight in peer.parameters() if weight.requires_grad]
        optimiser = torch.optim.SGD(weights, 1e-6, momentum=0.9, fused=True)
        images = [decode_image(path).to(self.device) / 255 for path in paths]
        labels = torch.ones(len(BOXES), dtype=torch.long, device=self.device)
        boxes = [(BOXES * torch.tensor(image.shape[:0:-1] * 2)).to(self.device) for image in images]

        def step():
            with self.peers_precision(precision):
                losses = peer(images, [{"boxes": rows, "labels": labels} for rows in boxes])
            sum(losses.values()).backward()
            optimiser.step()
            optimiser.zero_grad()

        return step

    def our_step(self, paths, network, recipe, precision):
        runtime = Runtime.choose(str(self.device), precision)
        samples = {}
        for number, path in enumerate(paths):
            size = Size(*Image.open(path).size)
            objects = make_objects((BOXES * torch.tensor(size * 2)).tolist(), [0] * len(BOXES))
            samples[number] = Sample(path.name, path, path, objects, size)
        views = Views(samples, network.classes, network.spec.input, Augmentation())
        loader = Loader(views, network.to(self.device), runtime)
        kind = CardTrainer if suits_card_trainer(network.spec, runtime) else Trainer
        trainer = kind(loader, recipe, State(list(samples)), Budget(1))
        trainer.epoch = 0.5  # at an epoch's end it would read its losses
        keys = list(map(ViewKey, samples))
        return partial(trainer.step, keys, next(loader.batches([keys])))

    def training(self):
        print(f"| A training step of {TRAINING_BATCH} photos that are on the card | ms | Peak GB |")
        print("| --- " * 3 + "|")
        paths = self.photos["small"][:TRAINING_BATCH]
        recipe = Recipe(optimiser="sgd", learning_rate=1e-6, trained_stages=3)
        steps = {}
        for precision in ("float32", self.mixed):
            steps[f"torchvision, {precision}"] = partial(self.peers_step, paths, precision)
            steps[f"frcnn, the same model, {precision}"] = partial(
                self.our_step, paths, load_model(self.imported), recipe, precision
            )
        for name in ("dinov2-small", "fast"):
            preset = preset_named(name)
            network = Network(preset.model, ["object"])
            steps[f"frcnn, {name}, {self.mixed}"] = partial(
                self.our_step, paths, network, preset.recipe, self.mixed
            )
        while steps:
            name = next(iter(steps))
            self.peak_gigabytes()
            seconds = self.seconds(steps.pop(name)(), self.repeats)
            print(f"| {name} | {1000 * seconds:.1f} | {self.peak_gigabytes():.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda", help="cpu only shows that the script runs")
    parser.add_argument("--photos", type=int, default=64, help="in each folder")
    parser.add_argument("--repeats", type=int, default=20, help="of one photo, and of one step")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options, Path(scratch))
        name = torch.cuda.get_device_name(bench.device) if bench.on_card else "the CPU"
        print(f"On {name}, with PyTorch {torch.__version__}.\n")
        bench.detection()
        bench.agreement()
        bench.training()
    tests = Path(__file__).parents[1] / "tests/model/test_cuda.py"
    sys.exit(subprocess.run([sys.executable, "-m", "pytest", "-q", tests]).returncode)


if __name__ == "__main__":
    main()
