"""`frcnn import` and `frcnn export`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from frcnn.api.conversion import export_model, import_model
from frcnn.cli.options import InputSide, Masks, Model, ModelSettings, parse_numbers, parse_settings
from frcnn.config.published import DETECTRON2, TORCHVISION
from frcnn.paper.presets import TORCHVISION_SSD

_THREE = "three numbers, such as 0.485,0.456,0.406"
_Statistic = Annotated[
    str | None,
    Option(
        metavar="A,B,C", help="As in the model's configuration, in its units.", show_default="that library's"
    ),
]


def import_(
    checkpoint: Annotated[
        Path, Argument(help="A Faster or Mask R-CNN of torchvision or Detectron2, or an SSD300.")
    ],
    out: Annotated[Path, Option(metavar="FILE.safetensors", help="The model file to write.")],
    preset: Annotated[
        str | None,
        Option(
            help=f"{', '.join([*TORCHVISION, *TORCHVISION_SSD, *DETECTRON2])}.",
            show_default="recognised from the file",
        ),
    ] = None,
    classes: Annotated[
        Path | None,
        Option(help="The class names in order: one on each line, or JSON or YAML.", show_default="numbers"),
    ] = None,
    pixel_mean: _Statistic = None,
    pixel_std: _Statistic = None,
    channel_order: Annotated[
        str | None, Option(help="RGB or BGR, as in Detectron2's INPUT.FORMAT.", show_default="that library's")
    ] = None,
    settings: ModelSettings = None,
) -> None:
    """Convert another library's checkpoint, without running any code from it."""
    import_model(
        checkpoint,
        out,
        preset=preset,
        classes=classes,
        pixel_mean=parse_numbers(pixel_mean, _THREE),
        pixel_std=parse_numbers(pixel_std, _THREE),
        channel_order=channel_order,
        settings=parse_settings(settings),
    )
    print(out)


def export(
    out: Annotated[Path, Option(metavar="FILE.onnx", help="The file to write.")],
    model: Model = None,
    size: InputSide = None,
    int8: Annotated[
        bool, Option("--int8", help="Quantise to 8 bits, for speed. Convolutions need --data too.")
    ] = False,
    masks: Masks = None,
    data: Annotated[
        Path | None, Option(help="A dataset on which to score the file, and to calibrate --int8.")
    ] = None,
    fixed: Annotated[
        str | None,
        Option(metavar="NxHxW", help="Take batches of just this shape, as TensorRT and phones need."),
    ] = None,
    settings: ModelSettings = None,
) -> None:
    """Write a model as one ONNX file, which takes any image and runs without PyTorch."""
    changes = parse_settings(settings)
    shape = None if fixed is None else [int(number) for number in re.findall(r"-?\d{1,9}", fixed)]
    export_model(model, out, size=size, settings=changes, int8=int8, masks=masks, data=data, fixed=shape)
    print(out)
