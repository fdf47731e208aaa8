"""Stage 5: convert the blended prediction for a tile to output values.

`restore_outliers` adds back what preprocessing removed. `TileEncoder` then clamps the result to the bounds from
`compute_lower_bounds`, quantizes it to an `OutputEncoding`, corrects the band means and restores nodata.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hsrblocks.data.cube import Cube
from hsrblocks.data.nodata import compute_valid_mask, is_representable, iterate_row_chunks
from hsrblocks.errors import InputError, make_unknown_name_error
from hsrblocks.inference.preprocess import PreprocessedTile
from hsrblocks.inference.report import CorrectionReport
from hsrblocks.inference.tiling import BICUBIC_RADIUS_PIXELS, Region, to_hwc, to_nchw
from hsrblocks.ops import memory
from hsrblocks.ops.bicubic import upsample_bicubic

INTEGER_DTYPES = [f"{kind}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)]
OUTPUT_DTYPES = [*INTEGER_DTYPES, "float16", "float32", "float64"]
CPU_QUANTIZE_VALUES_PER_CHUNK = 2**19  # small enough to stay in the cache through every step of quantization

MEAN_RELATIVE_TOLERANCE = 0.003
MAX_CORRECTION_GAIN = 4.0  # above 1, because saturated values do not respond to the correction
BISECTION_STEP_COUNT = 12


def restore_outliers(prediction: Tensor, inputs: PreprocessedTile, region: Region, noisy_bands: np.ndarray) -> None:
    """Add the hot pixels and noisy bands of `inputs` to the `prediction` (rows, columns, bands) for `region`, in place.

    They may be real signal, so they are not discarded. A noisy band is upsampled bicubically. A hot value is added to
    its own block only, because it would ring into its neighbors.
    """
    scale = len(prediction) // (region.bottom - region.top)
    tile = inputs.crop(region)
    is_noisy = torch.from_numpy(noisy_bands).to(prediction.device)
    hot_values = (tile.filled - tile.filtered).masked_fill_(is_noisy, 0)
    rows, columns, bands = hot_values.nonzero(as_tuple=True)
    blocks = prediction.unflatten(0, (-1, scale)).unflatten(2, (-1, scale))
    blocks[rows, :, columns, :, bands] += hot_values[rows, columns, bands, None, None]
    if noisy_bands.any():
        context = inputs.crop(region.expand(BICUBIC_RADIUS_PIXELS, inputs.region))
        upsampled = to_hwc(upsample_bicubic(to_nchw(context.filled[..., is_noisy]), scale))
        prediction[..., is_noisy] = upsampled[region.get_slices(context.region, scale)]


def compute_lower_bounds(inputs: PreprocessedTile, region: Region) -> Tensor:
    """Return the lower bound (H, W, bands) of the output in the block of each LR pixel of `region`.

    It is zero if no valid value in the pixel's 3x3 neighborhood is negative, and otherwise minus infinity. This applies
    both to the stored values and to the physical values, which have the cube's scales and offsets applied.
    """
    inputs = inputs.crop(region.expand(1, inputs.region))
    valid = torch.from_numpy(inputs.valid).to(inputs.filled.device)
    padded = F.pad(inputs.filled.where(valid, torch.inf), (0, 0, 1, 1, 1, 1), value=torch.inf)
    row_minimums = padded[:-2].minimum(padded[1:-1]).minimum(padded[2:])
    minimums = row_minimums[:, :-2].minimum(row_minimums[:, 1:-1]).minimum(row_minimums[:, 2:])
    minimums = minimums[region.get_slices(inputs.region)]
    bounds = torch.where(minimums >= 0, 0, -torch.inf)
    if inputs.cube.offsets is not None:
        scales = 1 if inputs.cube.scales is None else torch.tensor(inputs.cube.scales)
        stored_zeros = torch.where(torch.as_tensor(scales > 0), -torch.tensor(inputs.cube.offsets) / scales, -torch.inf)
        stored_zeros = stored_zeros.to(minimums)
        bounds = bounds.maximum(stored_zeros.where(minimums >= stored_zeros, -torch.inf))
    return bounds


@dataclass(frozen=True)
class OutputEncoding:
    """The dtype and the nodata value of the output."""

    dtype: np.dtype
    nodata: float | None

    @classmethod
    def from_cube(cls, cube: Cube, dtype: Any = None) -> "OutputEncoding":
        """Choose the encoding for the input `cube` and the requested `dtype`, which defaults to that of `cube`.

        The nodata value of `cube` is kept if `dtype` can represent it. Otherwise nodata becomes NaN, the minimum of a
        signed integer dtype, or the maximum of an unsigned one.
        """
        try:
            dtype_name = cube.data.dtype.name if dtype is None else np.dtype(dtype).name
        except (TypeError, ValueError, SyntaxError):
            dtype_name = str(dtype)
        if dtype_name not in OUTPUT_DTYPES:
            raise make_unknown_name_error("dtype", dtype, OUTPUT_DTYPES)
        output_dtype = np.dtype(dtype_name)
        if cube.nodata is not None and is_representable(output_dtype, cube.nodata):
            return cls(output_dtype, cube.nodata)
        if output_dtype.kind == "f":
            return cls(output_dtype, None if cube.nodata is None else np.nan)
        if not _contains_nodata(cube):
            return cls(output_dtype, None)
        if output_dtype.kind == "i":
            return cls(output_dtype, np.iinfo(output_dtype).min)
        return cls(output_dtype, min(np.iinfo(output_dtype).max, 2**53))  # must be exact in float64

    def quantize(self, values: Tensor) -> Tensor:
        """Round and saturate `values` to the output dtype, avoiding the nodata value. The result is floating point."""
        if self.dtype.kind != "f" and self.dtype.itemsize > 2:
            values = values.cpu().double()  # float32 cannot represent every 32-bit integer
        minimum, maximum = self._get_valid_range(values.dtype)
        quantized = values.clamp(minimum, maximum)
        if self.dtype.kind != "f":
            quantized.round_()
        if self.nodata is not None and minimum <= self.nodata <= maximum:
            margin = self._get_nodata_margin(self.nodata)
            distance = (quantized - self.nodata).abs_()
            if distance.amin() < margin:
                # nodata + margin for values at or above nodata, and nodata - margin for values below it
                nearest_valid = (values >= self.nodata).to(quantized).mul_(2 * margin).add_(self.nodata - margin)
                quantized = nearest_valid.where(distance < margin, quantized)
        return quantized

    def cast_cube(self, cube: Cube, valid: np.ndarray) -> np.ndarray:
        """Return the data of `cube` in the output dtype, with the output's nodata value where `valid` is false."""
        if cube.data.dtype == self.dtype:
            return cube.data
        values = self.quantize(torch.from_numpy(np.where(valid, cube.data, 0).astype(np.float64))).numpy()
        values[~valid] = np.nan if self.nodata is None else self.nodata
        return values.astype(self.dtype)

    def _get_nodata_margin(self, nodata: float) -> float:
        """Return the minimum distance of a valid value from `nodata`. GDAL masks floats within a few ULPs of it."""
        if self.dtype.kind != "f":
            return max(1, float(np.spacing(abs(nodata))))
        limits = np.finfo(np.float16 if self.dtype == np.float16 else np.float32)
        return max(8 * float(limits.eps) * abs(nodata), float(limits.tiny))

    def _get_valid_range(self, compute_dtype: torch.dtype) -> tuple[float, float]:
        """Return the range of the output dtype, excluding a nodata value at either end."""
        if self.dtype.kind == "f":
            maximum = min(float(np.finfo(self.dtype).max), torch.finfo(compute_dtype).max)
            minimum = -maximum
        else:
            minimum = float(np.iinfo(self.dtype).min)
            maximum = float(np.iinfo(self.dtype).max)
            if self.dtype.itemsize >= 8:  # the conversion to float rounded the maximum up
                maximum = float(np.nextafter(maximum, 0))
        if self.nodata is not None and np.isfinite(self.nodata):
            margin = self._get_nodata_margin(self.nodata)
            if abs(self.nodata - minimum) < margin:
                minimum = self.nodata + margin
            if abs(self.nodata - maximum) < margin:
                maximum = self.nodata - margin
        return minimum, maximum


class TileEncoder:
    """Converts tiles to an `OutputEncoding`, subject to lower bounds and to the mean of each band.

    Clamping, saturation, rounding and the model can each bias a band's mean. Where the bias of a cell exceeds
    `MEAN_RELATIVE_TOLERANCE`, only the excess is subtracted, in proportion to the bias of each block. A block is the
    `scale` x `scale` HR pixels that cover one LR pixel, and the private methods take HR values as blocks
    (H, scale, W, scale, bands).

    Args:
        encoding: The dtype and nodata value of the output.
        scale: The upsampling factor.
        report: Receives the corrections that are applied.
    """

    def __init__(self, encoding: OutputEncoding, scale: int, report: CorrectionReport) -> None:
        self.encoding = encoding
        self.scale = scale
        self.report = report

    def encode(
        self,
        prediction: Tensor,
        low_res: np.ndarray,
        predicted_mask: np.ndarray,
        lower_bounds: Tensor | None = None,
        cells: Sequence[tuple[slice, slice]] = (),
    ) -> np.ndarray:
        """Return the output values (scale * H, scale * W, bands) of one tile.

        Args:
            prediction: The blended prediction (scale * H, scale * W, bands). It is clamped in place.
            low_res: The input (H, W, bands), in the output dtype.
            predicted_mask: A mask (H, W, bands). Where it is false, the block is filled with the value of `low_res`.
            lower_bounds: The lower bound (H, W, bands) of each block, or None for no clamping.
            cells: The LR rows and columns of each cell whose band means are preserved. Requires `lower_bounds`.
        """
        height, width, band_count = low_res.shape
        output = memory.allocate_pooled((height, self.scale, width, self.scale, band_count), low_res.dtype)
        blocks = prediction.unflatten(0, (height, self.scale)).unflatten(2, (width, self.scale))
        mask = torch.from_numpy(predicted_mask)
        if lower_bounds is not None:
            lower_bounds = lower_bounds.where(mask.to(lower_bounds.device), -torch.inf)[:, None, :, None]
            if self.encoding.dtype.kind != "f":
                lower_bounds.ceil_()
        block_means = self._quantize_blocks(blocks, lower_bounds, torch.from_numpy(output))

        target_means = torch.from_numpy(np.where(predicted_mask, low_res, 0).astype(np.float64))
        block_bias = (block_means - target_means).where(mask, 0)
        if not block_bias.sum().isfinite():
            raise InputError(
                "the prediction contains NaN: the model's weights are corrupt, or the input values are far outside "
                "its training range"
            )
        for rows, columns in cells:
            assert lower_bounds is not None
            self._correct_band_means(
                blocks[rows, :, columns],
                lower_bounds[rows, :, columns],
                output[rows, :, columns],
                target_means[rows, columns],
                block_bias[rows, columns],
                mask[rows, columns],
            )

        for row in np.flatnonzero(~predicted_mask.all((1, 2))):
            np.copyto(output[row], low_res[row, :, None], where=~predicted_mask[row, :, None])
        return output.reshape(height * self.scale, width * self.scale, band_count)

    def _quantize_blocks(self, blocks: Tensor, lower_bounds: Tensor | None, output: Tensor) -> Tensor:
        """Clamp and quantize `blocks` into `output`, and return the mean of each quantized block (H, W, bands)."""
        rows_per_chunk = max(CPU_QUANTIZE_VALUES_PER_CHUNK // blocks[0].numel(), 1) if blocks.is_cpu else len(blocks)
        block_sums = []
        for top in range(0, len(blocks), rows_per_chunk):
            rows = slice(top, top + rows_per_chunk)
            chunk = blocks[rows]
            if lower_bounds is not None:
                bounds = lower_bounds[rows]
                if clamped_count := int((chunk.amin(1).amin(2) < bounds[:, 0, :, 0]).count_nonzero()):
                    self.report.clamped_block_count += clamped_count
                    torch.maximum(chunk, bounds, out=chunk)
            quantized = self.encoding.quantize(chunk)
            # Casting on the GPU reduces the transfer size for a narrow dtype.
            output[rows] = quantized.to(output.dtype) if quantized.is_cuda else quantized
            block_sums.append(quantized.sum(1).sum(2))
        return torch.cat(block_sums).cpu().double() / self.scale**2

    def _correct_band_means(
        self,
        blocks: Tensor,
        lower_bounds: Tensor,
        output: np.ndarray,
        target_means: Tensor,
        block_bias: Tensor,
        mask: Tensor,
    ) -> None:
        """Rewrite the bands of one cell of `output` whose bias exceeds the tolerance."""
        input_sums = target_means.sum((0, 1))
        bias = block_bias.sum((0, 1))
        max_bias = MEAN_RELATIVE_TOLERANCE * input_sums.abs()
        bands = (bias.abs() > max_bias).nonzero()[:, 0]
        if not len(bands):
            return
        self.report.mean_corrected_bands.update(bands.tolist())
        signs = bias[bands].sign()
        target_sums = input_sums[bands] + signs * max_bias[bands]

        # With the bands first, the operations below run along contiguous rows.
        def select_bands(values: Tensor) -> Tensor:
            return values[..., bands].cpu().movedim(-1, 0)

        def upsample_nearest(values: Tensor) -> Tensor:
            return values.expand(-1, -1, 1, -1, self.scale).contiguous()

        band_blocks = select_bands(blocks).contiguous()
        band_bounds = upsample_nearest(select_bands(lower_bounds))
        band_mask = upsample_nearest(select_bands(mask[:, None, :, None])).flatten(1).double()
        band_bias = select_bands(block_bias[:, None, :, None])
        correction = upsample_nearest(band_bias.where(band_bias * signs.view(-1, 1, 1, 1, 1) > 0, 0).float())

        def apply_correction(gains: Tensor) -> Tensor:
            corrected = band_blocks - gains.view(-1, 1, 1, 1, 1) * correction
            return self.encoding.quantize(corrected.clamp_(min=band_bounds))

        # Quantization is nonlinear, so bisect for the smallest gains that reach target_sums.
        gains = torch.full((len(bands),), MAX_CORRECTION_GAIN, dtype=torch.float32)
        for step in range(1, BISECTION_STEP_COUNT + 1):
            smaller_gains = gains - MAX_CORRECTION_GAIN / 2**step
            sums = (apply_correction(smaller_gains).sum(2).flatten(1) * band_mask).sum(1) / self.scale**2
            gains = smaller_gains.where(signs * (sums - target_sums) <= 0, gains)
        output[..., bands.numpy()] = apply_correction(gains).movedim(0, -1).numpy()


def _contains_nodata(cube: Cube) -> bool:
    if cube.data.dtype.kind != "f" and cube.nodata is None:
        return False
    return not all(compute_valid_mask(chunk, cube.nodata).all() for chunk in iterate_row_chunks(cube.data))
