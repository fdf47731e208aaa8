"""False-color RGB previews of cubes."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from hsrblocks.data.cube import Cube, find_non_constant_bands
from hsrblocks.paths import write_atomically

RGB_WAVELENGTHS_NM = (650, 550, 460)
MAX_WAVELENGTH_ERROR_NM = 50
MAX_WAVELENGTH_UM = 30  # wavelengths that are all below this are in micrometers
FALLBACK_BAND_FRACTIONS = (0.7, 0.4, 0.1)  # positions of R, G and B along the band axis
STRETCH_PERCENTILES = (2, 98)
PANEL_PIXELS = 512
MARGIN_PIXELS = 44


def render_false_color(
    image: np.ndarray, wavelengths: np.ndarray | None = None, reference: np.ndarray | None = None
) -> np.ndarray:
    """Render three bands of a cube as an RGB image with a percentile contrast stretch.

    Args:
        image: Array of shape (H, W, C). NaN is rendered black.
        wavelengths: Center wavelength of each band, in nanometers or micrometers.
        reference: Image that determines the bands and the stretch, so that several renderings are comparable.
            Defaults to `image`.

    Returns:
        float32 array of shape (H, W, 3) in [0, 1].
    """
    reference = image if reference is None else reference
    band_indices = _select_rgb_bands(reference, wavelengths)
    rgb = image[..., band_indices].astype(np.float64)
    for channel, band_index in enumerate(band_indices):
        band = reference[..., band_index]
        values = band[np.isfinite(band)].astype(np.float64)
        low, high = np.percentile(values, STRETCH_PERCENTILES) if values.size else (0, 1)
        rgb[..., channel] = (rgb[..., channel] - low) / (high - low or 1)
    return np.nan_to_num(rgb).clip(0, 1).astype(np.float32)


def save_comparison(path: Path, low_res: Cube, high_res: Cube) -> None:
    """Save previews of the same area in `low_res` and `high_res`, side by side and with one contrast stretch."""
    low_res_values = _mask_invalid_values(low_res)
    high_res_values = _mask_invalid_values(high_res)
    scale = len(high_res_values) // len(low_res_values)
    panels = {
        "Before": render_false_color(low_res_values, low_res.wavelengths),
        f"After, x{scale}": render_false_color(high_res_values, low_res.wavelengths, low_res_values),
    }
    save_panels(path, panels)


def save_panels(path: Path, panels: Mapping[str, np.ndarray]) -> None:
    """Save RGB images in [0, 1] as a row of labeled panels, resized by nearest neighbor to match the last one."""
    from PIL import Image, ImageDraw

    height, width, _ = list(panels.values())[-1].shape
    zoom = max(PANEL_PIXELS // max(height, width), 1)
    panel_size = (width * zoom, height * zoom)
    panel_stride = width * zoom + MARGIN_PIXELS
    canvas = Image.new("RGB", (len(panels) * panel_stride + MARGIN_PIXELS, height * zoom + 2 * MARGIN_PIXELS), "white")
    for index, (label, rgb) in enumerate(panels.items()):
        panel = Image.fromarray((rgb * 255).round().astype(np.uint8))
        left = MARGIN_PIXELS + index * panel_stride
        canvas.paste(panel.resize(panel_size, Image.Resampling.NEAREST), (left, MARGIN_PIXELS))
        ImageDraw.Draw(canvas).text((left, MARGIN_PIXELS // 6), label, "black", font_size=0.6 * MARGIN_PIXELS)
    with write_atomically(path) as temporary_path:
        canvas.save(temporary_path)


def _mask_invalid_values(cube: Cube) -> np.ndarray:
    """Return the data with NaN at nodata values and in bad bands."""
    valid = cube.valid() if cube.good_bands is None else cube.valid() & cube.good_bands
    return np.where(valid, cube.data, np.float32(np.nan))


def _select_rgb_bands(image: np.ndarray, wavelengths: np.ndarray | None) -> list[int]:
    """Return the true-color band indices if `wavelengths` cover them, or else three widely spaced bands."""
    if wavelengths is None and image.shape[2] == 3:
        return [0, 1, 2]
    candidates = np.flatnonzero(find_non_constant_bands(image))
    if not candidates.size:
        return [0, 0, 0]
    if wavelengths is not None:
        centers = np.asarray(wavelengths, float)[candidates]
        centers_nm = centers * 1000 if centers.max() < MAX_WAVELENGTH_UM else centers
        distances_nm = np.abs(centers_nm[:, None] - RGB_WAVELENGTHS_NM)
        if distances_nm.min(0).max() < MAX_WAVELENGTH_ERROR_NM:
            return candidates[distances_nm.argmin(0)].tolist()
    return [int(candidates[int(fraction * len(candidates))]) for fraction in FALLBACK_BAND_FRACTIONS]
