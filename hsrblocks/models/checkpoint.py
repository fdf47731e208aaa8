"""Save and load checkpoints: one safetensors file with the weights, the resolved spec and the provenance."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from torch.overrides import TorchFunctionMode

from hsrblocks.errors import InputError
from hsrblocks.models.spec import build_network, merge_spec
from hsrblocks.networks import Network
from hsrblocks.paths import write_atomically

FORMAT_VERSION = 1
CHECKPOINT_FILENAME = "model.safetensors"
HEADER_KEYS = ("format_version", "spec", "provenance")
# A spec within this margin of the parameter limit is built, so that load_state_dict can name the mismatched tensor.
PARAMETER_MARGIN_ELEMENTS = 2**24
MAX_MISMATCH_MESSAGE_CHARS = 200


def save_model(
    model: nn.Module, path: str | os.PathLike, *, half: bool = False, provenance: Mapping[str, Any] | None = None
) -> None:
    """Save a model as a self-contained checkpoint for `load_model`.

    Args:
        model: A model from `create_model` or `load_model`, optionally wrapped by `torch.compile`.
        path: The output file. An existing directory, or a string with a trailing slash, selects `model.safetensors`
            in that directory. Missing directories are created, and an existing file is replaced atomically.
        half: Whether to store the weights in float16, which halves the file size.
        provenance: A JSON-serializable record of how the model was trained. Defaults to `model.provenance`.

    Raises:
        InputError: If `model` has no spec, `half` is true and a weight is not finite in float16, or the spec or
            `provenance` is not JSON-serializable.

    Examples:
        >>> from hsrblocks import create_model, load_model, save_model
        >>> model = create_model("hsrmamba_lite_x2", in_chans=8, width=8)
        >>> save_model(model, "model.safetensors", provenance={"dataset": "example"})
        >>> load_model("model.safetensors").provenance
        {'dataset': 'example'}
    """
    model = getattr(model, "_orig_mod", model)  # unwrap torch.compile
    if not isinstance(model, Network) or not model.spec:
        raise InputError(f"model must be created by create_model or load_model, got {type(model).__name__}")
    state_dict = {}
    for name, tensor in model.state_dict().items():
        dtype = torch.float16 if half and tensor.is_floating_point() else tensor.dtype
        state_dict[name] = tensor.to("cpu", dtype, copy=True).contiguous()
        if half and not state_dict[name].isfinite().all():
            raise InputError(f"{name} has values that are not finite in float16; pass half=False")
    try:
        header = {
            "format_version": str(FORMAT_VERSION),
            "spec": json.dumps(model.spec),
            "provenance": json.dumps(model.provenance if provenance is None else dict(provenance)),
        }
    except TypeError as error:
        raise InputError(f"the spec and provenance of a checkpoint must be JSON-serializable: {error}") from error
    with write_atomically(_resolve_checkpoint_path(path)) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(state_dict, header))


def load_model(path: str | os.PathLike, **overrides: Any) -> Network:
    """Load a model from a checkpoint that `save_model` or a training run wrote.

    Args:
        path: A safetensors file, or a directory that contains `model.safetensors`.
        **overrides: Values to merge into the stored spec. They must not change the scale or the weights' shapes.

    Returns:
        The model on the CPU, in float32 and in eval mode.

    Raises:
        InputError: If the file is missing, is damaged or has an unsupported format version, or if the weights do
            not match the spec.

    Examples:
        >>> from hsrblocks import create_model, load_model, save_model
        >>> save_model(create_model("hsrmamba_lite_x2", in_chans=8, width=8), "run/")
        >>> model = load_model("run")
        >>> model.in_chans, model.scale, model.training
        (8, 2, False)
    """
    path = _resolve_checkpoint_path(path)
    if not path.is_file():
        raise InputError(f"{path}: no such checkpoint")
    try:
        str(path).encode()
    except UnicodeEncodeError:  # safetensors would report it as a damaged file
        raise InputError(f"{path}: not valid UTF-8; rename the file or directory") from None
    try:
        with safe_open(path, "pt") as file:
            stored_spec, provenance = _parse_header(file.metadata() or {}, path)
            state_dict = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, json.JSONDecodeError) as error:
        raise InputError(f"{path}: damaged or not a safetensors file; pickle files are not loaded ({error})") from error

    stored_spec = merge_spec({}, stored_spec, str(path))
    spec = merge_spec(stored_spec, overrides, "overrides") if overrides else stored_spec
    if spec["scale"] != stored_spec["scale"]:
        raise InputError(f"{path}: the weights are for scale={stored_spec['scale']}, got scale={spec['scale']}")

    error_prefix = f"{path}: the weights do not match the {'overridden spec' if overrides else 'spec'}"
    with torch.random.fork_rng(devices=[]), _ParameterLimitMode(state_dict, error_prefix):
        model = build_network(spec, str(path))
    try:
        model.load_state_dict(state_dict)
    except RuntimeError as error:
        _heading, first_mismatch, *_ = str(error).splitlines()
        raise InputError(f"{error_prefix}: {first_mismatch.strip()[:MAX_MISMATCH_MESSAGE_CHARS]}") from error
    model.provenance = provenance
    return model.eval()


class _ParameterLimitMode(TorchFunctionMode):
    """Abort the construction of a model far larger than `state_dict`, before a damaged spec exhausts memory."""

    def __init__(self, state_dict: Mapping[str, torch.Tensor], error_prefix: str) -> None:
        self.stored_elements = sum(tensor.numel() for tensor in state_dict.values())
        self.remaining_elements = 2 * self.stored_elements + PARAMETER_MARGIN_ELEMENTS
        self.error_prefix = error_prefix

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty:  # torch.nn layers allocate their parameters with it
            self.remaining_elements -= func(*args, **kwargs | {"device": "meta"}).numel()
            if self.remaining_elements < 0:
                raise InputError(
                    f"{self.error_prefix}, which requires far more parameters than the {self.stored_elements:,} stored"
                )
        return func(*args, **kwargs)


def _resolve_checkpoint_path(path: str | os.PathLike) -> Path:
    expanded_path = Path(path).expanduser()
    if expanded_path.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        return expanded_path / CHECKPOINT_FILENAME
    return expanded_path


def _parse_header(header: Mapping[str, str], path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the spec and the provenance from a checkpoint's safetensors metadata."""
    if missing_keys := [key for key in HEADER_KEYS if key not in header]:
        raise InputError(
            f"{path}: not an hsrblocks checkpoint (the header lacks {', '.join(missing_keys)}); "
            "write one with save_model"
        )
    if header["format_version"] != str(FORMAT_VERSION):
        raise InputError(
            f"{path}: unsupported checkpoint format {header['format_version']}, expected {FORMAT_VERSION}; "
            "upgrade hsrblocks"
        )
    spec = json.loads(header["spec"])
    provenance = json.loads(header["provenance"])
    if not isinstance(spec, dict) or not isinstance(provenance, dict):
        raise InputError(f"{path}: damaged header: spec and provenance must be JSON objects")
    return spec, provenance
