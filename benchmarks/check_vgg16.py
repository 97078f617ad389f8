"""Compare our VGG-16, on its published ImageNet weights, with timm's.

python benchmarks/check_vgg16.py PHOTO...
"""

import sys

import numpy as np
import timm
import torch
from PIL import Image

from frcnn.model.network import Network
from frcnn.paper.presets import PAPER_PRESETS
from frcnn.weights.hub import fetch
from frcnn.weights.pretrained import load_pretrained


@torch.no_grad()
def main():
    spec, theirs = PAPER_PRESETS["vgg16"].model, timm.create_model("vgg16.tv_in1k", pretrained=True).eval()
    ours = Network(spec, ["object"])
    load_pretrained(ours, fetch(spec.backbone.weights))
    mean, std = (torch.tensor(theirs.pretrained_cfg[name])[:, None, None] for name in ("mean", "std"))
    print("| Photo | Largest difference in conv5_3, over its largest value | The same in fc7 |")
    print("| --- | --- | --- |")
    for path in sys.argv[1:]:
        pixels = torch.from_numpy(np.array(Image.open(path).convert("RGB").resize((224, 224))))[None]
        their_conv5 = theirs.features[:-1]((pixels.permute(0, 3, 1, 2) / 255 - mean) / std)
        their_fc7 = theirs.pre_logits(theirs.features[-1](their_conv5)).flatten(1)
        (conv5,) = ours.backbone(pixels)
        fc7 = ours.head.box_head.features(torch.max_pool2d(conv5, 2).permute(0, 2, 3, 1), None)
        pairs = (conv5, their_conv5), (fc7, their_fc7)
        print(f"| {path} | {' | '.join(f'{(a - b).abs().max() / b.max():.1e}' for a, b in pairs)} |")


if __name__ == "__main__":
    main()
