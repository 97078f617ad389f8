"""Starting one network from what another has learned."""

from frcnn.data.class_names import matching_labels
from frcnn.model.network import Network
from frcnn.utils.console import count_of_classes, note
from frcnn.utils.errors import ModelError


def start_from(network: Network, source: Network, source_name: str) -> None:
    """Copy each layer that fits. Of the outputs for classes, those of a class with the same name are kept."""
    architectures = [model.spec.backbone.architecture.partition(".")[0] for model in (source, network)]
    if architectures[0] != architectures[1]:
        raise ModelError(
            f"{source_name} is built on {architectures[0]}, and this run on {architectures[1]}; "
            "leave --preset and --backbone out to take the model's design"
        )
    branches = network.head.branches
    of_branches = [layer for branch in branches.values() for layer in branch.class_layers()]
    class_layers = network.head.class_layers() + of_branches
    by_class = {parameter for layer in class_layers for parameter in layer.parameters()}
    wanted = {
        name: tensor for name, tensor in network.state_dict(keep_vars=True).items() if tensor not in by_class
    }
    learned = source.state_dict()
    fitting = {
        name: learned[name]
        for name in wanted
        if name in learned and learned[name].shape == wanted[name].shape
    }
    network.load_state_dict(fitting, strict=False)
    network.provenance = source.provenance

    for layer in class_layers:  # a new class starts blank, until `imprint` or training fills it in
        for weight in layer.parameters():
            if weight.ndim > 1:
                weight.detach().zero_()
    source_labels = matching_labels(network.classes, source.classes)
    fits = network.head.copy_classes(source.head, source_labels)
    for name in branches.keys() & source.head.branches.keys():
        branches[name].copy_classes(source.head.branches[name], source_labels)
    known = f"which knows {len(source_labels)} of the {count_of_classes(len(network.classes))}"
    note(f"Starting from {source_name}, {known if fits else 'whose outputs do not fit'}.")
    if new := list(dict.fromkeys(_part_of(name) for name in wanted if name not in fitting)):
        note(f"New layers start afresh in the {' and the '.join(new)}.")


def _part_of(weight_name: str) -> str:
    """Such as `neck` or `mask head`."""
    return weight_name.removeprefix("head.").partition(".")[0].replace("_", " ")
