"""Stage 3: run the model on one tile, with sampling-phase correction and optional self-ensemble."""

import itertools
from typing import Any

import torch
from torch import Tensor

from hsrblocks.data.degradation import Degradation
from hsrblocks.errors import InputError, UnavailableError
from hsrblocks.networks import Network, SpectralSubspace

LANCZOS_LOBE_COUNT = 4
FLIP_DIMS = [(), (2,), (3,), (2, 3)]


def resolve_blur(model: Network, blur: Degradation | str | None) -> tuple[Degradation | None, Tensor | None]:
    """Apply `SpectralSubspace.resolve_blur`. Any other network accepts only None and "auto"."""
    if isinstance(model, SpectralSubspace):
        return model.resolve_blur(blur)
    if blur is not None and str(blur).strip().lower() != "auto":
        raise InputError(f"blur: {type(model).__name__} has no blur conditioning; omit blur, got {blur} (CLI: --blur)")
    return None, None


def predict_tile(model: Network, low_res: Tensor, ensemble: bool = False, **model_options: Any) -> Tensor:
    """Super-resolve `low_res` (1, bands, H, W) to (1, bands, scale * H, scale * W).

    If `ensemble` is true, average the predictions for the eight flips and rotations. `model_options` are passed to
    the model.
    """
    prediction = _predict_centered(model, low_res, model_options)
    if not ensemble:
        return prediction
    for flip_dims, transpose in itertools.product(FLIP_DIMS, [False, True]):
        if transpose:
            prediction += _predict_centered(model, low_res.flip(flip_dims).mT, model_options).mT.flip(flip_dims)
        elif flip_dims:  # the identity was computed above
            prediction += _predict_centered(model, low_res.flip(flip_dims), model_options).flip(flip_dims)
    return prediction.div_(8)


def _predict_centered(model: Network, low_res: Tensor, model_options: dict[str, Any]) -> Tensor:
    """Run the model, and align its output with the pixel centers of the input.

    A model trained with the corner phase shifts the image up and left by (scale - 1) / 2 HR pixels.
    """
    try:
        prediction = model(low_res, **model_options).float()
    except torch.OutOfMemoryError as error:
        raise UnavailableError(
            f"{low_res.device} ran out of memory; pass a smaller tile or another device (CLI: --tile, --device)"
        ) from error
    if get_sampling_phase(model) == "corner":
        for dim in (2, 3):
            prediction = _shift_lanczos(prediction, dim, (model.scale - 1) / 2)
    return prediction


def get_sampling_phase(model: Network) -> str:
    """Return where in each HR block the model's training inputs were sampled: "centre" or "corner"."""
    degradation = model.provenance.get("degradation")
    phase = degradation.get("phase", "centre") if isinstance(degradation, dict) else "centre"
    if phase not in ("centre", "corner"):
        raise InputError(f"the model's degradation phase must be 'centre' or 'corner', got {phase!r}")
    return phase


def _shift_lanczos(image: Tensor, dim: int, shift: float) -> Tensor:
    """Shift `image` by `shift` pixels toward higher indices of `dim`, with replicate padding."""
    offsets = torch.arange(1 - LANCZOS_LOBE_COUNT, LANCZOS_LOBE_COUNT + 1) + int(shift)
    distances = (offsets - shift).double()
    weights = distances.sinc() * (distances / LANCZOS_LOBE_COUNT).sinc()
    length = image.shape[dim]
    leading_padding = int(offsets[-1])
    padded_indices = torch.arange(-leading_padding, length + LANCZOS_LOBE_COUNT).clamp(0, length - 1)
    padded = image.index_select(dim, padded_indices.to(image.device))
    shifted = torch.zeros_like(image)
    for offset, weight in zip(offsets.tolist(), (weights / weights.sum()).tolist(), strict=True):
        shifted.add_(padded.narrow(dim, leading_padding - offset, length), alpha=weight)
    return shifted
