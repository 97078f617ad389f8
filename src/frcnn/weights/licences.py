"""Saying when a backbone's weights come with terms of their own, which a trained model inherits."""

from frcnn.utils.console import log

_PERMISSIVE = {"apache-2.0", "mit", "bsd-3-clause"}


def warn_of_licence(weights: str) -> None:
    """Only timm records the licences of its weights."""
    owner, _, name = weights.partition("/")
    if owner != "timm":
        return
    import timm

    if name not in timm.list_pretrained():
        return
    config = timm.get_pretrained_cfg(name)
    if config and config.license not in _PERMISSIVE:
        log.warning(
            "timm gives the licence of %s as %s, and the model is built on those weights; "
            "read their terms before you use it commercially or share it",
            name,
            config.license or "unknown",
        )
