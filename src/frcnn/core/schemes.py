"""The ways to train the two stages of one detector."""

from dataclasses import dataclass
from typing import Literal

from frcnn.core.recipe import Recipe
from frcnn.core.spec import ModelSpec


@dataclass(frozen=True)
class Stage:
    """Which parts learn, each from its own losses. A scheme's stages have equal parts of the run."""

    name: str
    shared: bool = True
    """The backbone, as far as it ever learns, and the neck."""
    rpn: bool = True
    head: bool = True
    through_boxes: bool = False
    """Whether the head's loss also reaches the RPN, by way of the proposals' corners."""
    begins: Literal["as_is", "apart", "together"] = "as_is"
    """`apart` leaves the shared layers to the RPN and gives the head fresh ones; `together` undoes that."""


JOINT = Stage("joint")
_FOUR_STEPS = (
    Stage("the RPN", head=False),
    Stage("the head, on layers of its own", rpn=False, begins="apart"),
    Stage("the RPN, on the head's layers", shared=False, head=False, begins="together"),
    Stage("the head alone", shared=False, rpn=False),
)
_SCHEMES = {
    "joint": (JOINT,),
    "full-joint": (Stage("full joint", through_boxes=True),),
    "alternating": _FOUR_STEPS,
    "unshared": _FOUR_STEPS[:2],
}


def stages_of(spec: ModelSpec, recipe: Recipe) -> tuple[Stage, ...]:
    return _SCHEMES[recipe.scheme] if spec.proposals.method == "rpn" else (Stage("Fast R-CNN", rpn=False),)
