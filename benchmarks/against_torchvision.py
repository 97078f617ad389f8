"""Time frcnn and torchvision's fasterrcnn_resnet50_fpn in turn, on the same weights, photos and input size.

python benchmarks/against_torchvision.py PHOTO...

This is for the CPU, and gpu.py is for a GPU.
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

import frcnn
from frcnn.config.recipe import Recipe
from frcnn.data.images import resized_pixels
from frcnn.model.batch import Batch, Target
from frcnn.model.runtime import Runtime
from frcnn.model.torch_backend import TorchBackend
from frcnn.paper.anatomy import time_steps
from frcnn.structures.boxes import Size, rescale
from frcnn.structures.instances import Instances
from frcnn.training.optimiser import OptimizerStep
from frcnn.weights.model_file import load_model
from peers import as_tensor, torchvision_model

BOXES = torch.tensor([[0.1, 0.1, 0.5, 0.9], [0.4, 0.3, 0.9, 0.8], [0.7, 0.1, 0.8, 0.25]])  # shares of a photo
TRAINED_STAGES, RATE = 3, 1e-5


def in_turn(jobs, inputs):
    """Each job's median seconds. They take turns, so that a busy moment costs all alike."""

    def seconds(job, given):
        started = time.perf_counter()
        job(given)
        return time.perf_counter() - started

    turns = [[seconds(job, given) for job in jobs.values()] for given in [inputs[0], *inputs]]
    return dict(zip(jobs, map(statistics.median, zip(*turns[1:], strict=True)), strict=True))


def print_times(title, times):
    print(f"\n| {title} | Milliseconds | Times as fast |\n| --- | --- | --- |")
    for name, seconds in times.items():
        print(f"| {name} | {1000 * seconds:.0f} | {times['torchvision'] / seconds:.1f} |", flush=True)


def detection(peer, model, paths):
    @torch.inference_mode()
    def theirs(path):
        return peer([as_tensor(Image.open(path).convert("RGB"))])[0]["boxes"]

    jobs = {"torchvision": theirs}
    for precision in dict.fromkeys(["float32", str(Runtime.choose("cpu").dtype).removeprefix("torch.")]):
        for source in (model, "builtin", "builtin-fast"):
            name = "the same model" if source == model else source
            detector = frcnn.load(source, device="cpu", precision=precision)
            jobs[f"frcnn, {name}, {precision}"] = partial(detector.detect, threshold=0.05, max_detections=100)
    print_times("From a file to its boxes", in_turn(jobs, paths))


def steps(model, photo):
    network = load_model(model)
    pixels = resized_pixels(photo, network.spec.input.size_for(Size(*photo.size)))
    plain = load_model(model).to("meta")  # where every convolution is counted as an ordinary one
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        plain.feature_maps(Batch.of_pixels(torch.from_numpy(pixels[None]).to("meta")))
    times = time_steps(TorchBackend(network, Runtime.choose("cpu", "float32")), pixels, 3)
    square = torch.randn(2048, 2048)
    peak = 2 * len(square) ** 3 / in_turn({"": lambda matrix: matrix @ matrix}, [square] * 9)[""] / 1e9
    rate = counter.get_total_flops() / times["convolutions"] / 1e6
    print(
        "\nShares in float32:",
        ", ".join(f"{name} {seconds / times['total']:.0%}" for name, seconds in times.items()),
    )
    print(f"The convolutions do the work of {rate:.0f} GFLOPS, and a matrix product runs at {peak:.0f}.")


def training(peer, model, photos):
    peer.train()
    for name, module in peer.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d) or name in (
            "backbone.body.conv1",
            "backbone.body.layer1",
        ):
            module.eval().requires_grad_(False)
    optimiser = torch.optim.SGD(
        [weight for weight in peer.parameters() if weight.requires_grad], RATE, momentum=0.9
    )
    labels = torch.ones(len(BOXES), dtype=torch.long)

    def theirs(photo):
        truth = {"boxes": (BOXES * torch.tensor(photo.size * 2)), "labels": labels}
        sum(peer([as_tensor(photo)], [truth]).values()).backward()
        optimiser.step()
        optimiser.zero_grad()

    network, runtime = load_model(model), Runtime.choose("cpu", "float32")
    network.set_trainable_stages(TRAINED_STAGES)
    updater = OptimizerStep(network, Recipe(optimiser="sgd", learning_rate=RATE), runtime)

    def ours(photo):
        size = network.spec.input.size_for(Size(*photo.size))
        boxes = torch.from_numpy(rescale(BOXES.numpy(), Size(1, 1), size))
        pixels = torch.from_numpy(resized_pixels(photo, size)[None])
        target = Target(Instances(boxes, labels.float(), labels - 1), boxes[:0])
        assert updater.step(network.losses(Batch([size], pixels, targets=[target]), torch.Generator()), 0.5)

    print_times("A training step, float32", in_turn({"torchvision": theirs, "frcnn": ours}, photos))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="+")
    options = parser.parse_args()
    photos = [Image.open(path).convert("RGB") for path in options.photos]
    peer = torchvision_model("fasterrcnn_resnet50_fpn", photos[0])
    with tempfile.TemporaryDirectory() as scratch:
        torch.save(peer.state_dict(), checkpoint := Path(scratch) / "peer.pth")
        frcnn.import_model(checkpoint, model := Path(scratch) / "model.safetensors")
        detection(peer, model, options.photos)
        steps(model, photos[0])
        training(peer, model, photos[:3])


if __name__ == "__main__":
    main()
