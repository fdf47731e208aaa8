"""Super-resolution of cubes and arrays in memory."""

import logging
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from hsrblocks.data.band_axis import find_band_axis, get_bands_last_axes
from hsrblocks.data.cube import Cube, check_fits_in_memory
from hsrblocks.data.degradation import Degradation
from hsrblocks.errors import InputError
from hsrblocks.inference.pipeline import ModelOrName, Upscaler, declare_fill_value
from hsrblocks.inference.report import CorrectionReport

CubeOrArray = TypeVar("CubeOrArray", Cube, np.ndarray)

logger = logging.getLogger(__name__)


def super_resolve(
    cube: CubeOrArray,
    model: ModelOrName = None,
    *,
    scale: int | None = None,
    device: str | torch.device | None = None,
    dtype: Any = None,
    tile: int | None = None,
    ensemble: bool = False,
    band_axis: int | None = None,
    blur: Degradation | str | None = None,
    corrections: bool = True,
) -> CubeOrArray:
    """Super-resolve a hyperspectral cube, preserving its units, metadata and geographic extent.

    Each nodata value becomes exactly one `scale` x `scale` block of nodata. Constant bands, and bands that
    `Cube.good_bands` marks as bad, are upsampled by nearest neighbor. If no nodata value is declared, a conventional
    fill value such as -9999 is treated as nodata. Neither `cube` nor `model` is modified.

    Args:
        cube: A `Cube` of shape (H, W, bands), or a 3-D array.
        model: A network, the name of a pretrained model, or the path of a checkpoint. Defaults to the pretrained
            `hsrmamba_lite` for `scale`.
        scale: The upsampling factor. Defaults to the scale of `model`, or to 4 if `model` is None.
        device: The device to run on. Defaults to the device of `model` if it is a network, and otherwise to the
            accelerator if one is available.
        dtype: The output dtype. Defaults to the input dtype. Integer outputs are rounded and saturated.
        tile: The tile stride in input pixels, at least 8, which is rounded to a multiple of the model's window stride.
            It affects memory use but not the result, so it is ignored for a fixed-band model, for the `corner`
            sampling phase and with `ensemble`. Defaults to a stride that needs about 0.5 GB of memory.
        ensemble: Whether to average the predictions for the eight flips and rotations (geometric self-ensemble), at
            eight times the cost.
        band_axis: The band axis of an array input, as in `read_cube`. Must be None for a `Cube`.
        blur: The sensor's point spread function (PSF), as a `Degradation` or as text such as `"gaussian,fwhm=1.2"`.
            The output then degrades back to the input. None assumes a narrow PSF, or the one that the model was
            fine-tuned on. `"auto"` infers the PSF from the image, and oversharpens defocused scenes.
        corrections: Whether to exclude hot pixels and noisy bands from the model's input, keep the output
            non-negative where the input is, and preserve the band means. They are logged to `hsrblocks.inference`, at
            the level WARNING if the input has hot pixels or noisy bands, and otherwise at INFO.

    Returns:
        A `Cube` of shape (scale * H, scale * W, bands) if `cube` is a `Cube`. Otherwise an array with the same axis
            order as the input.

    Raises:
        InputError: If an argument is invalid, `model` does not match `scale` or the band count, or the prediction
            contains NaN.
        UnavailableError: If `device` is unavailable or runs out of memory.

    Examples:
        >>> import numpy as np
        >>> from hsrblocks import Cube, super_resolve
        >>> low_res = Cube(np.random.default_rng(0).integers(0, 10_000, (12, 16, 31), dtype=np.uint16))
        >>> high_res = super_resolve(low_res, scale=4)
        >>> high_res.data.shape, high_res.data.dtype.name
        ((48, 64, 31), 'uint16')
    """
    upscaler = Upscaler(
        model, scale=scale, device=device, dtype=dtype, tile=tile, ensemble=ensemble, blur=blur, corrections=corrections
    )
    if isinstance(cube, Cube):
        if band_axis is not None:
            raise InputError(f"band_axis must be None for a Cube, whose band axis is always last, got {band_axis}")
        return _super_resolve_cube(upscaler, cube)
    if np.ndim(cube) != 3:
        raise InputError(f"cube must be a Cube (see read_cube) or a 3-D array, got shape {np.shape(cube)}")
    array = np.asanyarray(cube)
    if band_axis is None:
        band_axis = find_band_axis(array, "super_resolve")
    axes = get_bands_last_axes(band_axis)
    high_res = _super_resolve_cube(upscaler, Cube(array.transpose(axes)))
    return high_res.data.transpose(np.argsort(axes))


def _super_resolve_cube(upscaler: Upscaler, cube: Cube) -> Cube:
    check_fits_in_memory(upscaler.create_output_template(cube).data)  # before the pass over the data
    cube = declare_fill_value(cube, "super_resolve")
    template = upscaler.create_output_template(cube)
    report = CorrectionReport()
    output = np.empty(template.data.shape, template.data.dtype)
    for tile in upscaler.iterate_tiles(cube, template, report=report):
        if tile.high_res.shape == output.shape:  # a single tile needs no copy
            output = tile.high_res
        else:
            height, width = tile.high_res.shape[:2]
            output[tile.top : tile.top + height, tile.left : tile.left + width] = tile.high_res
    if summary := report.format_summary():
        level = logging.WARNING if report.hot_value_count or report.noisy_bands else logging.INFO
        logger.log(level, "super_resolve: %s; corrections=False disables this (CLI: --no-corrections)", summary)
    return replace(template, data=output)
