"""The inference loop shared by `super_resolve` and `hsrblocks upscale`: preprocess, predict, blend, postprocess."""

import bisect
import copy
import itertools
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hsrblocks.data.cube import Cube
from hsrblocks.data.degradation import Degradation
from hsrblocks.data.nodata import detect_fill_value
from hsrblocks.errors import InputError
from hsrblocks.inference.blending import ContextBuffer, TileBlender, correct_bicubic_padding
from hsrblocks.inference.postprocess import OutputEncoding, TileEncoder, compute_lower_bounds, restore_outliers
from hsrblocks.inference.predict import predict_tile, resolve_blur
from hsrblocks.inference.preprocess import PreprocessedTile, Preprocessor
from hsrblocks.inference.report import CorrectionReport
from hsrblocks.inference.tiling import BICUBIC_RADIUS_PIXELS, Region, Tiling, is_tiling_exact, to_hwc, to_nchw
from hsrblocks.models.factory import load_trained_model
from hsrblocks.networks import Network
from hsrblocks.networks.subspace.consistency import FILTER_RADIUS, enforce_consistency
from hsrblocks.ops.devices import resolve_device

DEFAULT_MODELS = {scale: f"hsrmamba_lite_x{scale}" for scale in (2, 4, 8)}  # highest validation PSNR at each scale
DEFAULT_SCALE = 4
MIN_TILE_PIXELS = 8
PSF_PROBE_PIXELS = 257  # LR; wider than any PSF

ModelOrName = Network | str | os.PathLike | None

logger = logging.getLogger(__name__)


class OutputTile(NamedTuple):
    """A completed region of the output. Output tiles do not overlap.

    Attributes:
        top: The first row, in HR pixels.
        left: The first column, in HR pixels.
        high_res: The output values (scale * H, scale * W, bands), in the output dtype.
        low_res: The corresponding region (H, W, bands) of the input.
    """

    top: int
    left: int
    high_res: np.ndarray
    low_res: Cube


class Upscaler:
    """Applies a model to cubes tile by tile. See `super_resolve` for the arguments."""

    def __init__(
        self,
        model: ModelOrName = None,
        *,
        scale: int | None = None,
        device: str | torch.device | None = None,
        dtype: Any = None,
        tile: int | None = None,
        ensemble: bool = False,
        blur: Degradation | str | None = None,
        corrections: bool = True,
    ) -> None:
        if tile is not None and tile < MIN_TILE_PIXELS:
            raise InputError(f"tile must be at least {MIN_TILE_PIXELS} pixels, got {tile} (CLI: --tile)")
        self.model = _prepare_model(model, scale, device)
        self.scale = self.model.scale
        self.dtype = dtype
        self.ensemble = ensemble
        self.blur = blur
        self.corrections = corrections
        # If the tile grid would affect the result, the grid is fixed.
        self.is_tiling_exact = is_tiling_exact(self.model, ensemble)
        self.tile_stride = tile if self.is_tiling_exact else None
        if tile is not None and not self.is_tiling_exact:
            logger.warning("tile=%d is ignored, because it would change the result of this model or ensemble", tile)

        degradation, blur_code = resolve_blur(self.model, blur)
        self._model_options: dict[str, Any] = {"blur": blur} if self.model.is_blur_conditioned else {}
        self._deferred_degradation = None
        if degradation is not None and self.is_tiling_exact:
            # The model's data consistency correction reads across tile borders, so it is applied after blending.
            self._model_options = {"blur_code": blur_code}
            self._deferred_degradation = degradation

    def create_output_template(self, cube: Cube) -> Cube:
        """Return a cube with the shape, dtype and metadata of the output for `cube`, without allocating its data."""
        height, width, band_count = cube.data.shape
        if self.model.in_chans not in (None, band_count):
            raise InputError(f"the model expects {self.model.in_chans} bands, but the cube has {band_count}")
        encoding = OutputEncoding.from_cube(cube, self.dtype)
        output_shape = (height * self.scale, width * self.scale, band_count)
        placeholder = np.broadcast_to(np.zeros((), encoding.dtype), output_shape)
        georeference = cube.georeference and cube.georeference.regrid(self.scale)
        return replace(cube, data=placeholder, nodata=encoding.nodata, georeference=georeference)

    def create_tiling(self, cube: Cube) -> Tiling:
        return Tiling(self.model, cube.data.shape[2], self.tile_stride)

    @torch.no_grad()
    def iterate_tiles(
        self,
        cube: Cube,
        template: Cube,
        temporary_directory: Path | None = None,
        report: CorrectionReport | None = None,
    ) -> Iterator[OutputTile]:
        """Super-resolve `cube` and yield the output tiles in row-major order.

        Args:
            cube: The input (H, W, bands). It is read in parts, twice: to analyze it and to super-resolve it.
            template: The result of `create_output_template(cube)`.
            temporary_directory: Where to buffer the overlap between tile rows. Defaults to the system's.
            report: Receives the corrections that are applied.
        """
        height, width, band_count = cube.data.shape
        device = next(self.model.parameters()).device
        preprocessor = Preprocessor(
            cube, device, band_agnostic=self.model.in_chans is None, detect_faults=self.corrections
        )
        report = report or CorrectionReport()
        report.hot_value_count = len(preprocessor.hot_indices)
        report.noisy_bands = set(np.flatnonzero(preprocessor.noisy_bands).tolist())
        encoding = OutputEncoding(template.data.dtype, template.nodata)
        encoder = TileEncoder(encoding, self.scale, report)

        # Band means are preserved per tile of the finest grid, which subdivides every other grid.
        delay = _compute_consistency_radius(self._deferred_degradation, self.scale)
        finest_tiling = Tiling(self.model, band_count, 1 if self.is_tiling_exact else None)
        row_edges = sorted(set(finest_tiling.get_output_edges(height, delay)))
        column_edges = sorted(set(finest_tiling.get_output_edges(width, delay)))

        for region, inputs, prediction in self._iterate_predictions(preprocessor, delay, temporary_directory):
            lower_bounds = None
            cells = []
            if self.corrections:
                restore_outliers(prediction, inputs, region, preprocessor.noisy_bands)
                lower_bounds = compute_lower_bounds(inputs, region)
                cells = Region.from_edges(
                    _select_range(row_edges, region.top, region.bottom),
                    _select_range(column_edges, region.left, region.right),
                )
            low_res = inputs.crop(region)
            high_res = encoder.encode(
                prediction,
                encoding.cast_cube(low_res.cube, low_res.valid),
                low_res.valid & preprocessor.predicted_bands,
                lower_bounds,
                [cell.get_slices(region) for cell in cells],
            )
            del prediction  # free it before the next tile is allocated
            yield OutputTile(region.top * self.scale, region.left * self.scale, high_res, low_res.cube)

    def _iterate_predictions(
        self, preprocessor: Preprocessor, delay: int, temporary_directory: Path | None
    ) -> Iterator[tuple[Region, PreprocessedTile, Tensor]]:
        """Yield disjoint regions, each with the input around it and its final prediction (rows, columns, bands).

        The regions lag `delay` pixels behind the tiles, so that the data consistency correction has its context.
        """
        scene = preprocessor.scene
        tiling = self.create_tiling(preprocessor.cube)
        spans = itertools.product(tiling.split_axis(scene.bottom), tiling.split_axis(scene.right))
        output_regions = Region.from_edges(
            tiling.get_output_edges(scene.bottom, delay), tiling.get_output_edges(scene.right, delay)
        )
        with (
            TemporaryFile(dir=temporary_directory) as overlap_file,
            TemporaryFile(dir=temporary_directory) as context_file,
        ):
            blender = TileBlender(self.scale, tiling.overlap, overlap_file, match_windows=self.is_tiling_exact)
            context_buffer = ContextBuffer(self.scale, 2 * delay, context_file)
            for (rows, columns), output_region in zip(spans, output_regions, strict=True):
                region = Region(rows.start, columns.start, rows.stop, columns.stop)
                inputs = preprocessor.read_tile(region.expand(max(2 * delay, BICUBIC_RADIUS_PIXELS), scene))
                prediction = self._predict_region(inputs, region, preprocessor.predicted_bands)
                prediction = blender.blend(prediction, rows, columns)
                if self._deferred_degradation is not None:
                    region = region._replace(bottom=rows.overlap_start, right=columns.overlap_start)
                    if region != scene:
                        prediction, region = context_buffer.extend(prediction, region)
                    low_res = to_nchw(inputs.crop(region).filtered)
                    prediction = to_hwc(enforce_consistency(to_nchw(prediction), low_res, self._deferred_degradation))
                    prediction = prediction[output_region.get_slices(region, self.scale)]
                if prediction.numel():
                    yield output_region, inputs, prediction
                del prediction

    def _predict_region(self, inputs: PreprocessedTile, region: Region, predicted_bands: np.ndarray) -> Tensor:
        """Return the prediction (scale * H, scale * W, bands) for the tile `region`, before blending."""
        low_res = to_nchw(inputs.crop(region).filtered.contiguous())
        if not (inputs.valid & predicted_bands).any():  # every output value is copied from the input
            return to_hwc(F.interpolate(low_res, scale_factor=self.scale))
        prediction = to_hwc(predict_tile(self.model, low_res, self.ensemble, **self._model_options))
        if self.is_tiling_exact:
            correct_bicubic_padding(prediction, inputs, region, self.scale)
        return prediction


def _compute_consistency_radius(degradation: Degradation | None, scale: int) -> int:
    """Return the distance in LR pixels up to which `enforce_consistency` reads, or 0 without a `degradation`."""
    if degradation is None:
        return 0
    center = PSF_PROBE_PIXELS // 2
    psf_radius = int(degradation.compute_matrix(PSF_PROBE_PIXELS, scale)[center].nonzero().max()) // scale - center
    # The PSF counts twice, because the inverse filter's weights also change near a border. The noise estimate adds 1.
    return 2 * psf_radius + 1 + FILTER_RADIUS + BICUBIC_RADIUS_PIXELS


def _select_range(sorted_values: list[int], minimum: int, maximum: int) -> list[int]:
    return sorted_values[bisect.bisect_left(sorted_values, minimum) : bisect.bisect_right(sorted_values, maximum)]


def declare_fill_value(cube: Cube, source: object) -> Cube:
    """Return `cube` with the result of `detect_fill_value` as its nodata value, and log that with the name `source`."""
    fill_value = detect_fill_value(cube)
    if fill_value is None:
        return cube
    logger.warning(
        "%s: treating the undeclared fill value %.7g as nodata; set nodata to override this (CLI: --nodata)",
        source,
        fill_value,
    )
    return replace(cube, nodata=fill_value)


def _prepare_model(model: ModelOrName, scale: int | None, device: str | torch.device | None) -> Network:
    """Return the model in float32 and eval mode on `device`. A network is copied if it would need modifying."""
    if model is None:
        model = DEFAULT_MODELS.get(DEFAULT_SCALE if scale is None else scale)
        if model is None:
            scales = ", ".join(map(str, DEFAULT_MODELS))
            raise InputError(
                f"pretrained weights exist for scales {scales}, got scale={scale}; "
                "train a model for this scale and pass it as model (CLI: --model)"
            )
    if isinstance(model, str | os.PathLike):
        network = load_trained_model(model).to(resolve_device(device))
    else:
        network = model
        parameter = next(model.parameters())
        target_device = parameter.device if device is None else resolve_device(device)
        if model.training or parameter.device != target_device or parameter.dtype != torch.float32:
            network = copy.deepcopy(model).to(target_device, torch.float32).eval()
    if scale not in (None, network.scale):
        raise InputError(f"scale must match the model's scale of {network.scale}, got {scale} (CLI: --scale)")
    return network
