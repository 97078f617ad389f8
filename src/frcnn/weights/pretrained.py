"""Loading the published weights of a classification network."""

import hashlib
import os
import re
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from frcnn.core.errors import ModelError
from frcnn.model.network import FasterRcnn

Weights = dict[str, Tensor]

_HUB_FILE = "model.safetensors"
_CAFFE_MEAN = (122.7717, 115.9465, 102.9801)  # red, green, blue
_VGG16 = [f"conv{block}_{n}" for block, count in enumerate((2, 2, 3, 3, 3), 1) for n in range(1, count + 1)]
_RENAMED = {
    # DINOv2's own repository uses the names of the transformers library.
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.cls_token": "cls_token",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "attention.attention": "attn",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
}
# Ours are Caffe's names, and these are those of timm and of torchvision.
_RENAMED_IN_VGG16 = {
    **{
        f"features.{n}.": f"{name}."
        for n, name in zip((0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28), _VGG16, strict=True)
    },
    **{"pre_logits.fc1": "fc6", "pre_logits.fc2": "fc7", "classifier.0": "fc6", "classifier.3": "fc7"},
}


def home() -> Path:
    """The folder for models that are downloaded, or put there by hand."""
    return Path(os.environ.get("FRCNN_HOME") or Path.home() / ".cache/frcnn")


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fetch(source: str) -> Path:
    """The safetensors file that `source` names, or that of a hub repository, downloaded on first use."""
    if source.endswith(".safetensors") or Path(source).is_file():
        return Path(source)
    if (by_hand := home() / f"{source.rpartition('/')[2]}.safetensors").is_file():
        return by_hand
    try:
        cached = try_to_load_from_cache(source, _HUB_FILE)
        return Path(cached if isinstance(cached, str) else hf_hub_download(source, _HUB_FILE))
    except Exception as error:  # the hub's client raises those of whichever HTTP library it uses
        raise ModelError(
            f"the pretrained backbone {source} could not be downloaded ({type(error).__name__}). Fetch "
            f"https://huggingface.co/{source}/resolve/main/{_HUB_FILE} and save it as {by_hand}"
        ) from error


def fetch_checked(source: str, sha256: str) -> Path:
    if sha256_of(path := fetch(source)) != sha256:
        raise ModelError(
            f"{path.resolve()} is not the {source} that this model was trained on, whose SHA-256 is "
            f"{sha256}; delete it, and it will be downloaded again"
        )
    return path


def load_pretrained(network: FasterRcnn, path: Path) -> None:
    """Fill the backbone from a classifier's file, and the head too where it is the classifier's top."""
    spec, head = network.spec, network.head
    try:
        published = load_file(path)
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path} cannot be read as a safetensors file: {error}") from error
    plain = spec.backbone.architecture in ("vgg16", "zf")
    first = "conv1_1.weight" if spec.backbone.architecture == "vgg16" else "conv1.weight"
    if plain and first in published:  # a file from Caffe, whose networks take BGR bytes less their mean
        published[first] = published[first].flip(1)
        network.pixel_mean.copy_(torch.tensor(_CAFFE_MEAN))
        network.pixel_deviation.fill_(1)
    published = _renamed(published, _RENAMED_IN_VGG16 if plain else _RENAMED)

    def fill(module: torch.nn.Module, prefix: str = "") -> None:
        weights = {}
        for name, own in module.state_dict().items():
            theirs = prefix + (re.sub(r"^\d+\.", "", name) if plain else unfolded(name))
            tensor = own if name.endswith("num_batches_tracked") else published.get(theirs)
            if tensor is None or tensor.shape != own.shape:
                raise ModelError(f"{path} does not fit the backbone: it has no {theirs} of {list(own.shape)}")
            weights[name] = tensor
        module.load_state_dict(weights)

    fill(network.backbone.body, "features." * (spec.backbone.architecture == "mobilenet_v3_large"))
    if spec.head.kind == "residual":
        fill(head.convolutions, "layer4.")
    elif plain and spec.head.kind == "dense" and head.grid and "fc6.weight" in published:
        if (
            published["fc6.weight"].numel() != head.grid.weight.numel()
        ):  # a head of another size starts afresh
            return
        published["fc6.weight"] = cells_first(published["fc6.weight"], spec.pooler.bins)
        # ZF halves these layers' outputs at test time, where our dropout doubles them in training.
        scale = 0.5 if spec.backbone.architecture == "zf" else 1
        for name in (name for name in published if name.startswith(("fc6.", "fc7."))):
            published[name] = scale * (published[name].flatten(1) if "weight" in name else published[name])
        fill(head.grid, "fc6.")
        fill(head.hidden[1], "fc7.")


def cells_first(weight: Tensor, bins: int) -> Tensor:
    """A layer that reads a grid by channel, row and column, as one that reads it with the channel last."""
    return weight.reshape(len(weight), -1, bins, bins).permute(0, 2, 3, 1).flatten(1)


def unfolded(name: str) -> str:
    """The usual name for a tensor of a `FoldedConv`, whose norm was the layer after the convolution."""
    name = re.sub(r"conv(\d)\.norm\.", r"bn\1.", name)
    name = re.sub(r"(\d+)\.norm\.", lambda match: f"{int(match[1]) + 1}.", name)
    return name.replace(".conv.", ".")


def _renamed(weights: Weights, names: dict[str, str]) -> Weights:
    renamed = {}
    for name, tensor in weights.items():
        for theirs, ours in names.items():
            name = name.replace(theirs, ours)
        renamed[name] = tensor
    for name in [name for name in renamed if ".query." in name]:
        parts = [renamed[name.replace("query", part)] for part in ("query", "key", "value")]
        renamed[name.replace("query", "qkv")] = torch.cat(parts)
    return renamed
