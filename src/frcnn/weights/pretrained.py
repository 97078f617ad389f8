"""Loading a backbone's published weights."""

import re
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from frcnn.core.errors import ModelError
from frcnn.model.backbone import Backbone

_HUB_FILE = "model.safetensors"
# DINOv2's own repository uses the names of the transformers library.
_TO_TIMM = {
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.cls_token": "cls_token",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "attention.attention": "attn",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
}


def load_pretrained(backbone: Backbone, source: str) -> None:
    """Fill a backbone from a hub repository or a safetensors file."""
    try:
        published = _with_timm_names(load_file(_fetch(source)))
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{source} cannot be read as a safetensors file: {error}") from error
    weights = {}
    for name, own in backbone.body.state_dict().items():
        tensor = published.get(_unfolded(name))
        if tensor is None or tensor.shape != own.shape:
            raise ModelError(
                f"{source} does not fit the backbone: it has no {_unfolded(name)} of {list(own.shape)}"
            )
        weights[name] = tensor
    backbone.body.load_state_dict(weights)


def _fetch(source: str) -> str:
    if source.endswith(".safetensors") or Path(source).is_file():
        return source
    try:
        return hf_hub_download(source, _HUB_FILE)
    except Exception as error:  # the hub's client raises those of whichever HTTP library it uses
        raise ModelError(
            f"the pretrained backbone {source} could not be downloaded ({type(error).__name__}). Fetch "
            f"https://huggingface.co/{source}/resolve/main/{_HUB_FILE} and pass --set backbone.weights=FILE"
        ) from error


def _with_timm_names(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for name, tensor in weights.items():
        for theirs, ours in _TO_TIMM.items():
            name = name.replace(theirs, ours)
        renamed[name] = tensor
    for name in [name for name in renamed if ".query." in name]:
        parts = [renamed[name.replace("query", part)] for part in ("query", "key", "value")]
        renamed[name.replace("query", "qkv")] = torch.cat(parts)
    return renamed


def _unfolded(name: str) -> str:
    """timm's name for a tensor of a `FoldedConv`, whose norm was the layer after the convolution."""
    name = re.sub(r"conv(\d)\.norm\.", r"bn\1.", name)
    name = re.sub(r"(\d+)\.norm\.", lambda match: f"{int(match[1]) + 1}.", name)
    return name.replace(".conv.", ".")
