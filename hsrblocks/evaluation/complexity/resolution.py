"""Resolve a block name or a model reference to a module and the input shapes to count it on."""

import inspect
from typing import Any, NamedTuple

from torch import nn

from hsrblocks.blocks.contract import Contract
from hsrblocks.blocks.registry import BLOCKS, RegistryEntry
from hsrblocks.errors import InputError, UnknownNameError, make_unknown_name_error
from hsrblocks.models import create_model, list_models, load_model
from hsrblocks.models.reference import ReferenceKind, resolve_model_reference
from hsrblocks.networks import NETWORKS, Network, subspace

DEFAULT_BAND_COUNT = 103  # that of Pavia University, as in the paper's tables
DEFAULT_BLOCK_CHANNELS = 64


class ResolvedModule(NamedTuple):
    """A module with the metadata that `hsrblocks info` prints."""

    module: nn.Module
    description: str
    contract: Contract
    input_shapes: list[tuple[int, ...]]
    provenance: dict[str, Any] | None  # None if the module is untrained


def resolve_module(reference: str, in_chans: int | None, size: int) -> ResolvedModule:
    """Create or load the block, zoo model, spec or checkpoint that `reference` names.

    Args:
        reference: A block name, a zoo model name, or the path of a spec or a checkpoint.
        in_chans: The input channel count. A block, a zoo model or a spec is built untrained on that many channels.
        size: The height and width of the input, whose batch size is 1.
    """
    if reference.lower() in BLOCKS:
        return _resolve_block(BLOCKS.get_entry(reference), in_chans or DEFAULT_BLOCK_CHANNELS, size)
    model, is_trained = _create_or_load_model(reference, in_chans)
    if in_chans and model.in_chans not in (None, in_chans):
        raise InputError(
            f"{reference}: the weights are for {model.in_chans} bands, got in_chans={in_chans} (CLI: --in-chans)"
        )
    band_count = model.in_chans or in_chans or DEFAULT_BAND_COUNT
    return ResolvedModule(
        module=model,
        description=model.spec["description"],
        contract=subspace.SUBSPACE_CONTRACT if model.in_chans is None else NETWORKS[model.spec["type"]].contract,
        input_shapes=[(1, band_count, size, size)],
        provenance=model.provenance if is_trained else None,
    )


def _resolve_block(entry: RegistryEntry, channels: int, size: int) -> ResolvedModule:
    contract = entry.contract
    kwargs = {"channels": channels} if "channels" in contract.argument_names else {}
    sizes = (
        dict.fromkeys(contract.free_names, channels) | {"B": 1, "H": size, "W": size} | entry.resolve_sizes(**kwargs)
    )
    input_shapes, _ = contract.compute_shapes(sizes)
    summary_line, _, _ = (inspect.getdoc(entry.module_class) or "").partition("\n")
    return ResolvedModule(entry.module_class(**kwargs), summary_line, contract, input_shapes, provenance=None)


def _create_or_load_model(reference: str, in_chans: int | None) -> tuple[Network, bool]:
    """Return the model, and whether it has trained weights."""
    accepted_kinds = ReferenceKind.ZOO_MODEL | ReferenceKind.SPEC_FILE | ReferenceKind.CHECKPOINT
    try:
        resolved = resolve_model_reference(reference, accepted_kinds)
    except UnknownNameError:
        raise make_unknown_name_error("model or block", reference, [*list_models(), *BLOCKS]) from None
    if resolved.kind is ReferenceKind.CHECKPOINT:
        return load_model(resolved.path), True
    if resolved.zoo_model and resolved.zoo_model.checkpoint_path and in_chans is None:
        return create_model(reference, pretrained=True), True
    overrides: dict[str, Any] = {"in_chans": in_chans} if in_chans else {}
    return create_model(reference, **overrides), False
