"""Loading the published weights of a classification network."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from hashlib import sha256
from pathlib import Path
from pickle import UnpicklingError

from msgspec.structs import replace
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, cat, nn

from frcnn.config.spec import BackboneSpec
from frcnn.model.network import Network
from frcnn.model.two_stage.box_head import BoxHead
from frcnn.model.two_stage.head import TwoStageHead
from frcnn.utils.console import log
from frcnn.utils.errors import ModelError
from frcnn.utils.files import home, write_durably
from frcnn.weights.hub import fetch, retried

Weights = dict[str, Tensor]

BATCH_COUNTER = "num_batches_tracked"
"""A batch norm's count of its updates, which a frozen one does not need and many files lack."""

_PERMISSIVE_LICENCES = {"apache-2.0", "mit", "bsd-3-clause"}
_CAFFE_MEAN = (122.7717, 115.9465, 102.9801)  # red, green, blue
_CAFFE_FIRST_LAYER = {"vgg16": "conv1_1.weight", "zf": "conv1.weight"}
_VGG16 = [f"conv{block}_{n}" for block, count in enumerate((2, 2, 3, 3, 3), 1) for n in range(1, count + 1)]
_TRANSFORMERS_TO_TIMM = {
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.cls_token": "cls_token",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "attention.attention": "attn",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
}
_TIMM_AND_TORCHVISION_TO_CAFFE = {
    **{
        f"features.{n}.": f"{name}."
        for n, name in zip((0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28), _VGG16, strict=True)
    },
    **{"pre_logits.fc1": "fc6", "pre_logits.fc2": "fc7", "classifier.0": "fc6", "classifier.3": "fc7"},
}


def pretrained_file(spec: BackboneSpec) -> Path:
    """The safetensors file of a backbone's first weights."""
    if not spec.weights.startswith(("https://", "http://")):
        warn_of_licence(spec.weights)
        return fetch(spec.weights)
    warn_of_licence(f"timm/{spec.architecture}")
    path = home() / f"{spec.architecture}-{sha256(spec.weights.encode()).hexdigest()[:8]}.safetensors"
    if not path.exists():
        import timm  # which alone knows how to turn its authors' checkpoints into its own layout

        only_there = {"url": spec.weights, "hf_hub_id": None}
        download = partial(timm.create_model, spec.architecture, True, pretrained_cfg_overlay=only_there)
        try:
            model = retried(download, spec.weights)
        except (OSError, RuntimeError, UnpicklingError) as error:
            raise ModelError(
                f"the pretrained backbone {spec.weights} could not be loaded: {error}"
            ) from error
        write_durably(
            path, save({name: tensor.clone().contiguous() for name, tensor in model.state_dict().items()})
        )
    return path


def suited_to_file(spec: BackboneSpec, path: Path) -> BackboneSpec:
    """The specification with Caffe's pixel statistics, if the file is from Caffe and none are given."""
    with _reading(path), safe_open(path, "pt") as file:
        if _CAFFE_FIRST_LAYER.get(spec.architecture) not in set(file.keys()):
            return spec
    return replace(spec, pixel_mean=spec.pixel_mean or _CAFFE_MEAN, pixel_std=spec.pixel_std or (1, 1, 1))


def load_pretrained(network: Network, path: Path) -> None:
    """Fill the backbone from a classifier's file, and the box head too where it is the classifier's top."""
    with _reading(path):
        published = load_file(path)
    architecture = network.spec.backbone.architecture
    body = network.backbone.body
    box_head = network.head.box_head if isinstance(network.head, TwoStageHead) else None
    if first_layer := _CAFFE_FIRST_LAYER.get(architecture):
        if first_layer in published:  # a file from Caffe, whose networks take blue, green and red
            published[first_layer] = published[first_layer].flip(1)
        published = _renamed(published, _TIMM_AND_TORCHVISION_TO_CAFFE)
        for stage in body:
            _fill(stage, published, path)
        if box_head:
            _fill_fully_connected(box_head, network, published, path)
        network.head.start_from_classifier(published)
        return
    if "embeddings.cls_token" in published:
        published = _with_fused_attention(_renamed(published, _TRANSFORMERS_TO_TIMM))
    if list(children := dict(body.named_children())) in (["model"], ["body"]):
        (body,) = children.values()  # timm wraps some networks whole, to take their feature maps
    _fill(body, published, path, "features." if architecture == "mobilenet_v3_large" else "")
    if box_head and box_head.spec.kind == "residual":
        _fill(box_head.convolutions, published, path, "layer4.")


def cells_first(weight: Tensor, bins: int) -> Tensor:
    """A layer that reads a grid by channel, row and column, as one that reads it with the channel last."""
    return weight.reshape(len(weight), -1, bins, bins).permute(0, 2, 3, 1).flatten(1)


def _fill(module: nn.Module, published: Weights, path: Path, prefix: str = "") -> None:
    # timm's feature extractors flatten `stages.0` to `stages_0`, so the two marks count as one.
    by_flat_name = {name.replace(".", "_"): tensor for name, tensor in published.items()}
    weights = {}
    for name, initial in module.state_dict().items():
        tensor = (
            initial if name.endswith(BATCH_COUNTER) else by_flat_name.get((prefix + name).replace(".", "_"))
        )
        if tensor is None or tensor.shape != initial.shape:
            raise ModelError(
                f"{path} does not fit the backbone: it has no {prefix}{name} of {list(initial.shape)}"
            )
        weights[name] = tensor
    module.load_state_dict(weights)


def _fill_fully_connected(box_head: BoxHead, network: Network, published: Weights, path: Path) -> None:
    """The paper's box head is the classifier's fc6 and fc7. One of another kind or size starts afresh."""
    fc6 = published.get("fc6.weight")
    grid = box_head.grid
    if box_head.spec.kind != "mlp" or not grid or fc6 is None or fc6.numel() != grid.weight.numel():
        return
    top = {name: tensor for name, tensor in published.items() if name.startswith(("fc6.", "fc7."))}
    top["fc6.weight"] = cells_first(fc6, network.spec.two_stage.pooler.output_size)
    # ZF halves these layers' outputs at test time, where our dropout doubles them in training.
    scale = 0.5 if network.spec.backbone.architecture == "zf" else 1
    top = {name: scale * (tensor.flatten(1) if tensor.ndim > 1 else tensor) for name, tensor in top.items()}
    _fill(grid, top, path, "fc6.")
    _fill(box_head.hidden[1], top, path, "fc7.")


def _renamed(weights: Weights, names: dict[str, str]) -> Weights:
    renamed = {}
    for name, tensor in weights.items():
        for old, new in names.items():
            name = name.replace(old, new)
        renamed[name] = tensor
    return renamed


def _with_fused_attention(weights: Weights) -> Weights:
    fused = {
        name.replace("query", "qkv"): cat(
            [weights[name.replace("query", part)] for part in ("query", "key", "value")]
        )
        for name in weights
        if ".query." in name
    }
    return weights | fused


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path} cannot be read as a safetensors file: {error}") from error


def warn_of_licence(weights: str) -> None:
    """A trained model inherits the terms of its backbone's weights, which only timm records."""
    owner, _, name = weights.partition("/")
    if owner != "timm":
        return
    import timm

    if name not in timm.list_pretrained():
        return
    config = timm.get_pretrained_cfg(name)
    if config and config.license not in _PERMISSIVE_LICENCES:
        log.warning(
            "timm gives the licence of %s as %s, and the model is built on those weights; "
            "read their terms before you use it commercially or share it",
            name,
            config.license or "unknown",
        )
