"""Train torchvision's Faster R-CNN on a ResNet-18 FPN for a fixed time, and score it as frcnn's models are.

    python benchmarks/train_torchvision.py DATA --minutes 10

torchvision has no trainer, so this loop follows its reference recipe (SGD with momentum, warm-up, mirroring,
frozen norms, three trained stages) with the schedule fitted to the time. All of the time goes to training.
At torchvision's own input size and RoI counts a CPU would hardly finish warming up, so both are reduced.
"""

import argparse
import json
import math
import random
import time

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.transforms.functional import to_tensor

from frcnn import Detections, evaluate, read_dataset
from frcnn.data.cleaning import clean
from frcnn.data.images import read_image

BATCH_SIZE = 2
LEARNING_RATE = 0.01
WARM_UP = 0.1


def build(classes, stock):
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    # The ImageNet weights of frcnn's own ResNet-18 preset.
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    backbone.body.load_state_dict({key: weights[key] for key in backbone.body.state_dict()})
    cheaper = {
        "min_size": 384,
        "max_size": 512,
        "box_batch_size_per_image": 64,
        "rpn_pre_nms_top_n_train": 500,
        "rpn_post_nms_top_n_train": 500,
    }
    model = FasterRCNN(backbone, classes + 1, box_score_thresh=0.001, **({} if stock else cheaper))
    return model.to(memory_format=torch.channels_last)


def example(sample):
    image = to_tensor(read_image(sample.path))
    boxes = torch.tensor(sample.objects["box"].tolist()).view(-1, 4)
    if random.random() < 0.5:
        image = image.flip(-1)
        boxes[:, [0, 2]] = image.shape[-1] - boxes[:, [2, 0]]
    return image, {"boxes": boxes, "labels": torch.tensor(sample.objects["label"].tolist()).long() + 1}


def train(model, samples, seconds):
    """Train until the time is up, and return how many images were seen."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.SGD(parameters, LEARNING_RATE, momentum=0.9, weight_decay=1e-4)
    start, seen, queue = time.monotonic(), 0, []
    while (progress := (time.monotonic() - start) / seconds) < 1:
        rate = min(progress / WARM_UP + 0.01, (1 + math.cos(math.pi * progress)) / 2)
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * rate
        if len(queue) < BATCH_SIZE:
            queue = random.sample(samples, len(samples))
        images, targets = zip(*(example(queue.pop()) for _ in range(BATCH_SIZE)), strict=True)
        optimiser.zero_grad()
        sum(model(list(images), list(targets)).values()).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 10)
        optimiser.step()
        seen += BATCH_SIZE
    return seen


@torch.inference_mode()
def detect(model, sample, classes):
    image = read_image(sample.path)
    found = {key: value.numpy() for key, value in model([to_tensor(image)])[0].items()}
    return Detections(found["boxes"], found["scores"], found["labels"] - 1, classes, *image.size)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a dataset with train and test splits")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--stock", action="store_true", help="keep torchvision's input size and RoI counts")
    options = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    data = read_dataset(options.data)
    model = build(len(data.classes), options.stock)
    seen = train(model, clean(data.split("train"))[0].samples, options.minutes * 60)
    model.eval()
    test = data.split("test")
    scores = evaluate(test, (detect(model, sample, data.classes) for sample in test.samples))
    print(json.dumps({**vars(options), "images_seen": seen, **scores.summary}))


if __name__ == "__main__":
    main()
