"""Create and list models."""

import os
from fnmatch import fnmatch
from typing import Any

from hsrblocks.errors import InputError
from hsrblocks.models.checkpoint import load_model
from hsrblocks.models.reference import ReferenceKind, resolve_model_reference
from hsrblocks.models.spec import build_network, merge_spec, read_spec
from hsrblocks.models.zoo import get_zoo_models
from hsrblocks.networks import Network


def list_models(pattern: str = "*", pretrained: bool = False) -> list[str]:
    """List the names of the zoo models.

    Args:
        pattern: A wildcard filter in `fnmatch` syntax, such as `"hsrmamba*_x4"`.
        pretrained: Whether to list only the models that have pretrained weights.

    Returns:
        The matching names, sorted.

    Examples:
        >>> from hsrblocks import list_models
        >>> list_models("*_x4", pretrained=True)
        ['hsrmamba_lite_x4', 'hsrmamba_x4']
    """
    return sorted(
        name
        for name, model in get_zoo_models().items()
        if fnmatch(name, pattern) and (model.checkpoint_path or not pretrained)
    )


def create_model(name: str | os.PathLike, pretrained: bool = False, **overrides: Any) -> Network:
    """Create a model from a zoo name or from a YAML spec.

    By default the model accepts any band count. With `in_chans`, the network is built directly on that many bands.
    Pretrained models accept any band count, and ignore `in_chans`.

    Args:
        name: A name from `list_models`, such as `"hsrmamba_x4"`, or a path that ends in `.yaml` or `.yml`.
        pretrained: Whether to load the bundled weights.
        **overrides: Values for any spec key, such as `in_chans=103` or `high={"reduction": 8}`.

    Returns:
        A model on the CPU that maps (B, bands, H, W) to (B, bands, scale * H, scale * W). It is in eval mode if
            `pretrained` is true, and in training mode otherwise.

    Raises:
        InputError: If `name` is unknown, the spec or an override is invalid, `scale` contradicts `name`, or
            `pretrained` is true and the model has no bundled weights.

    Examples:
        >>> import torch
        >>> from hsrblocks import create_model
        >>> model = create_model("hsrmamba_lite_x4", pretrained=True)
        >>> with torch.no_grad():
        ...     model(torch.rand(1, 31, 8, 8)).shape
        torch.Size([1, 31, 32, 32])
        >>> create_model("hsrmamba_x2", in_chans=103, width=16).in_chans
        103
    """
    reference = resolve_model_reference(name, ReferenceKind.ZOO_MODEL | ReferenceKind.SPEC_FILE)
    zoo_model = reference.zoo_model
    if zoo_model is not None and overrides.setdefault("scale", zoo_model.scale) != zoo_model.scale:
        raise InputError(f"{name} is a x{zoo_model.scale} model, got scale={overrides['scale']!r}")
    if not pretrained:
        return build_network(merge_spec(read_spec(reference.path), overrides, "overrides"), str(name))

    if zoo_model is None:
        raise InputError(f"{name}: pretrained=True requires a zoo name, got a spec; load a checkpoint with load_model")
    if zoo_model.checkpoint_path is None:
        raise InputError(f"{name} has no pretrained weights. Choose from: {', '.join(list_models(pretrained=True))}")
    overrides.pop("in_chans", None)
    return load_model(zoo_model.checkpoint_path, **overrides)


def load_trained_model(reference: str | os.PathLike, **overrides: Any) -> Network:
    """Load a pretrained zoo model by name or a checkpoint by path, with `overrides` merged into its spec."""
    resolved = resolve_model_reference(reference, ReferenceKind.ZOO_MODEL | ReferenceKind.CHECKPOINT)
    if resolved.kind is ReferenceKind.CHECKPOINT:
        return load_model(resolved.path, **overrides)
    return create_model(reference, pretrained=True, **overrides)
