"""Starting one network from what another has learned."""

import torch

from frcnn.core.console import note
from frcnn.core.errors import ModelError
from frcnn.model.network import FasterRcnn


@torch.no_grad()
def start_from(network: FasterRcnn, source: FasterRcnn, name: str) -> None:
    """Copy each layer that fits. Of the head's outputs, those of a class with the same name are kept."""
    theirs, own = source.state_dict(), network.state_dict()
    names = [key for key in own if not key.startswith("head.output.")]
    fitting = {key: theirs[key] for key in names if key in theirs and theirs[key].shape == own[key].shape}
    if source.spec.backbone.architecture != network.spec.backbone.architecture:
        raise ModelError(
            f"{name} is built on {source.spec.backbone.architecture}, and this run on "
            f"{network.spec.backbone.architecture}; leave --preset out to take the model's design"
        )
    network.load_state_dict(fitting, strict=False)

    known = {label.casefold(): index for index, label in enumerate(source.classes, 1)}
    shared = {
        new: known[key] for new, label in enumerate(network.classes, 1) if (key := label.casefold()) in known
    }
    head, old_head = network.head, source.head
    if head.output.in_features != old_head.output.in_features or head.spec.kind != old_head.spec.kind:
        shared = {}
    else:
        for new, old in ({0: 0} | shared).items():  # background is 0
            rows = [(head.offset_rows + new, old_head.offset_rows + old)]
            if head.spec.boxes_per_class == old_head.spec.boxes_per_class and (
                head.spec.boxes_per_class or not new
            ):
                rows += [(4 * new + axis, 4 * old + axis) for axis in range(4)]
            for row, old_row in rows:
                head.output.weight[row], head.output.bias[row] = (
                    old_head.output.weight[old_row],
                    old_head.output.bias[old_row],
                )
    afresh = f"; {count} tensors do not fit and start afresh" if (count := len(names) - len(fitting)) else ""
    note(f"Starting from {name}, which knows {len(shared)} of the {len(network.classes)} classes{afresh}.")
