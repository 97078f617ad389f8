"""The settings that the paper's experiments and its lineage add to the everyday ones."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta
from msgspec.structs import asdict, replace

from frcnn.config.head_spec import DenseSpec, HeadSpec
from frcnn.config.recipe import Recipe
from frcnn.config.settings import (
    BoxCount,
    Channels,
    Fraction,
    FractionBelowOne,
    NonNegative,
    Positive,
    Settings,
    variant,
)
from frcnn.config.spec import ModelSpec
from frcnn.config.two_stage_spec import AnchorSpec, BoxHeadSpec, PoolerSpec, TwoStageSpec
from frcnn.utils.errors import SettingError

LEARNED_PROPOSALS = ("rpn", "multibox")
_SSD_MAPS = 6
_Scales = Annotated[tuple[Positive, ...], Meta(min_length=_SSD_MAPS + 1, max_length=_SSD_MAPS + 1)]
_Ratios = Annotated[tuple[tuple[Positive, ...], ...], Meta(min_length=_SSD_MAPS, max_length=_SSD_MAPS)]


class PaperRecipe(Recipe, frozen=True):
    scheme: Literal["joint", "full-joint", "alternating", "unshared", "masks"] = "joint"
    """How the RPN and the box head take turns. `joint` is the paper's approximate joint training.
    With `masks`, only the mask head learns."""


class ProposalSpec(Settings, frozen=True):
    """Where the box head's proposals come from."""

    method: Literal["rpn", "multibox", "windows", "selective-search", "edge-boxes", "file"] = "rpn"
    """`windows` proposes every anchor. A classical method or a file makes the model a Fast R-CNN."""
    path: str = ""
    """The file of proposals, or the edge model that EdgeBoxes needs."""

    @property
    def is_external(self) -> bool:
        return self.method not in (*LEARNED_PROPOSALS, "windows")


class AblationSpec(Settings, frozen=True):
    """The paper's ablations of the RPN."""

    use_scores: bool = True
    """Without its scores, the RPN gives a random sample of its boxes in detection, and does no NMS."""
    use_deltas: bool = True
    """Without box regression, the RPN gives its anchors as they are in detection."""
    unshared: Literal["nothing", "neck", "backbone"] = "nothing"
    """How much of the network below it the RPN has its own copy of. The scheme `unshared` sets this."""


class MultiBoxSpec(Settings, frozen=True):
    """The layers of the proposal method `multibox`, which sees the whole image at once."""

    priors: Annotated[int, Meta(ge=1, le=10_000)] = 800
    """The number of prior boxes, which k-means places among the training boxes."""
    channels: Channels = 288
    """The channels to which the feature map is reduced, on a grid of 7 by 7."""
    width: Channels = 1536
    """The width of the hidden fully connected layer."""
    box_weight: NonNegative = 0.3
    """The weight of the corners' squared error, which its paper calls alpha."""


class PyramidPoolerSpec(PoolerSpec, frozen=True):
    """How a grid of features is pooled from each RoI."""

    image_scales: Annotated[tuple[Annotated[float, Meta(ge=0.1, le=4)], ...], Meta(max_length=16)] = ()
    """An image pyramid. An RoI is pooled from the input at that one of these scales which brings it nearest
    to 224 pixels."""


class PaperHeadSpec(TwoStageSpec, frozen=True, tag="two_stage"):
    """Faster R-CNN's head, in which a box head classifies and refines proposals."""

    pooler: PyramidPoolerSpec = PyramidPoolerSpec()
    proposals: ProposalSpec = ProposalSpec()
    ablation: AblationSpec = AblationSpec()
    multibox: MultiBoxSpec = MultiBoxSpec()

    @property
    def learned_proposals(self) -> str | None:
        return self.proposals.method if self.proposals.method in LEARNED_PROPOSALS else None

    @property
    def needs_proposals(self) -> bool:
        return self.proposals.is_external

    @property
    def not_inherited(self) -> dict[str, object]:
        return super().not_inherited | {"head.ablation.unshared": "nothing"}

    def check_levels(self, levels: int) -> None:
        if self.proposals.method in ("rpn", "windows"):  # which have anchors
            super().check_levels(levels)

    def check_exportable(self) -> None:
        if self.proposals.method != "rpn" or not self.ablation.use_scores:
            raise SettingError("a two-stage model can be exported only if it ranks an RPN's proposals")
        if self.pooler.image_scales or isinstance(self, SvmHeadSpec):
            raise SettingError("R-CNN, SPPnet and an image pyramid cannot be exported")


class SvmSpec(Settings, frozen=True):
    """The linear SVMs and the box regression that are fitted once the network has been fine-tuned."""

    c: Positive = 0.001
    """The weight of the hinge loss against the regulariser, for features whose mean norm is 20."""
    positive_weight: Positive = 2
    """How much more a true box counts than a negative."""
    negative_iou: Fraction = 0.3
    """A proposal that overlaps every object of a class by less is a negative of that class."""
    regression_iou: Fraction = 0.6
    """A proposal that overlaps an object by this much is an example for box regression."""
    ridge: NonNegative = 1000
    """The weight of the regulariser in box regression."""


class SvmHeadSpec(PaperHeadSpec, frozen=True):
    anchors: AnchorSpec = AnchorSpec(((128, 256, 512),))
    proposals: ProposalSpec = ProposalSpec("selective-search")
    box_head: BoxHeadSpec = BoxHeadSpec(class_specific_boxes=True)
    svm: SvmSpec = SvmSpec()

    def __post_init__(self) -> None:
        if not self.box_head.class_specific_boxes:
            raise ValueError("each class has its own box regression, so class_specific_boxes must be true")


class RcnnSpec(SvmHeadSpec, frozen=True, tag="rcnn"):
    """R-CNN, a two-stage head that warps each proposal's pixels and runs the whole network on them."""

    crop_size: Annotated[int, Meta(ge=16, le=1024)] = 224
    """The side of a warped proposal, in pixels. `head.pooler.context` says how much surrounds the box."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pooler.image_scales:
            raise ValueError("R-CNN warps every proposal to one size, so it takes no image_scales")


class SppSpec(SvmHeadSpec, frozen=True, tag="sppnet"):
    """SPPnet, a two-stage head that pools a spatial pyramid of grids from each proposal."""

    coarser_grids: Annotated[tuple[Annotated[int, Meta(ge=1, le=16)], ...], Meta(min_length=1)] = (3, 2, 1)
    """The bins along a side of each grid that is pooled beside that of `head.pooler.output_size`."""


class SsdSpec(HeadSpec, frozen=True, tag="ssd"):
    """SSD, which scores and regresses default boxes on six maps. It needs `input.square`."""

    scales: _Scales = (0.1, 0.2, 0.37, 0.54, 0.71, 0.88, 1.05)
    """The side of each map's smaller square, over the input's. The larger lies between this and the next."""
    ratios: _Ratios = ((2,), (2, 3), (2, 3), (2, 3), (2,), (2,))
    """Each map's aspect ratios, each of which gives a wide default box and a tall one."""
    channels: Annotated[int, Meta(ge=8, le=4096)] = 1024
    """The channels of the convolutions that stand for fc6 and fc7. Later layers have fractions of them."""
    positive_iou: Fraction = 0.5
    """A default box that overlaps an object by this much is a positive, as is each object's best."""
    negatives_per_positive: NonNegative = 3
    """Hard negative mining keeps this many background boxes, those of the highest loss, for each positive."""
    unused_logits: Annotated[int, Meta(ge=0, le=100_000)] = 0
    """Outputs that take part in the softmax but belong to no class, like the gaps in COCO's ids."""
    pre_nms_top_k: BoxCount = 400
    """How many of each class's best boxes go into NMS."""
    nms_iou: Fraction = 0.45
    """The IoU above which a detection suppresses a worse one of its class."""

    @property
    def not_inherited(self) -> dict[str, object]:
        return {"head.unused_logits": 0}


class YoloSpec(HeadSpec, frozen=True, tag="yolo"):
    """The first YOLO, whose fully connected layers give a grid of boxes. It needs `input.square`."""

    grid: Annotated[int, Meta(ge=1, le=14)] = 7
    """The number of cells along each side of the grid. A cell detects one object at most."""
    boxes_per_cell: Annotated[int, Meta(ge=1, le=16)] = 2
    """How many boxes a cell gives. They share its class probabilities."""
    channels: Annotated[int, Meta(ge=1, le=1024)] = 1024
    """The channels of the four convolutions before the fully connected layers."""
    hidden_width: Channels = 4096
    """The width of the hidden fully connected layer."""
    hidden_dropout: FractionBelowOne = 0.5
    """The dropout rate after that layer."""
    box_weight: NonNegative = 5
    """The weight of the boxes' squared error, which its paper calls lambda coord."""
    background_weight: NonNegative = 0.5
    """The weight of the confidence of a box that has no object, which its paper calls lambda noobj."""
    nms_iou: Fraction = 0.5
    """The IoU above which a detection suppresses a worse one of its class."""


class _ModelSpec(ModelSpec, frozen=True):
    head: PaperHeadSpec | DenseSpec | RcnnSpec | SppSpec | SsdSpec | YoloSpec  # type: ignore[assignment]


EXTENDED: dict[type, type[Settings]] = {ModelSpec: _ModelSpec, Recipe: PaperRecipe}
"""For each everyday type, the one that has the paper's fields too."""

H = TypeVar("H", bound=PaperHeadSpec)


def from_tree(tree: dict[str, Any], kind: type) -> Settings:
    """Settings that use none of the paper's fields get the everyday types, so that equal ones are equal."""
    settings = msgspec.convert(tree, EXTENDED[kind], strict=False)
    if isinstance(settings, PaperRecipe):
        return _narrowed(settings, Recipe) if settings.scheme == "joint" else settings
    spec = _narrowed(settings, ModelSpec)
    if type(spec.head) is PaperHeadSpec:
        everyday = replace(_narrowed(spec.head, TwoStageSpec), pooler=_narrowed(spec.head.pooler, PoolerSpec))
        if as_head(PaperHeadSpec, everyday) == spec.head:
            return replace(spec, head=everyday)
    return spec


def as_head(kind: type[H], head: TwoStageSpec, **changes: Any) -> H:
    """A two-stage head's settings as those of one of the paper's heads, with changes as in `variant`."""
    fields: dict[str, Any] = asdict(head) | {"pooler": PyramidPoolerSpec(**asdict(head.pooler))}
    return variant(kind(**fields), **changes)


def paper_head(spec: ModelSpec) -> PaperHeadSpec:
    """The settings of any two-stage head, with the paper's fields."""
    head = spec.two_stage
    return head if isinstance(head, PaperHeadSpec) else as_head(PaperHeadSpec, head)


def scheme_of(recipe: Recipe) -> str:
    return recipe.scheme if isinstance(recipe, PaperRecipe) else "joint"


def _narrowed(settings: Settings, kind: Any) -> Any:
    return kind(**{name: getattr(settings, name) for name in kind.__struct_fields__})
