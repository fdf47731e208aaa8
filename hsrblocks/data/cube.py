"""The `Cube` container: a hyperspectral image and its metadata."""

from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any

import numpy as np

from hsrblocks.data.georeference import Georeference
from hsrblocks.data.lazy import LazyArray
from hsrblocks.data.nodata import compute_valid_mask, replace_masked_values
from hsrblocks.errors import InputError

MAX_SIZE_PIXELS = 1_000_000  # per spatial axis
MAX_BANDS = 8_192
MAX_IN_MEMORY_BYTES = 32 * 10**9
PER_BAND_DTYPES = {"wavelengths": float, "fwhm": float, "good_bands": bool, "scales": float, "offsets": float}


@dataclass(frozen=True, eq=False, repr=False)
class Cube:
    """A hyperspectral image with optional spectral, radiometric and geospatial metadata.

    Args:
        data: Integer or floating-point array of shape (H, W, C), that is, rows x columns x bands. It contains the
            stored values: `scales` and `offsets` are preserved but never applied. The masked elements of a masked
            array become nodata.
        wavelengths: Center wavelength of each band, in `wavelength_units`.
        wavelength_units: Unit of `wavelengths` and `fwhm`, such as "Nanometers".
        fwhm: Full width at half maximum of each band.
        band_names: Name of each band.
        good_bands: ENVI's bad band list, which is False for each bad band.
        scales: Gain of each band. The physical value is `data * scales + offsets`.
        offsets: Offset of each band.
        units: Unit of the physical values.
        reflectance_scale: Stored value that corresponds to a reflectance of 1.
        nodata: Stored value that marks missing data. NaN is always treated as nodata.
        georeference: Mapping from pixel coordinates to map coordinates.
        envi_entries: ENVI header entries that have no field of their own and do not depend on the pixel grid, such
            as `{"sun elevation": "50"}`. Values are strings in ENVI syntax. ENVI and GeoTIFF files store them.

    Raises:
        InputError: If `data` has an unsupported shape or dtype, or a per-band field does not have C values.

    Examples:
        >>> import numpy as np
        >>> from hsrblocks import Cube
        >>> Cube(np.zeros((20, 30, 3), np.int16), wavelengths=[450, 550, 650], nodata=-9999)
        Cube(20 x 30 x 3 int16, wavelengths, nodata)
    """

    data: np.ndarray
    wavelengths: np.ndarray | None = None
    _: KW_ONLY
    wavelength_units: str | None = None
    fwhm: np.ndarray | None = None
    band_names: tuple[str, ...] | None = None
    good_bands: np.ndarray | None = None
    scales: np.ndarray | None = None
    offsets: np.ndarray | None = None
    units: str | None = None
    reflectance_scale: float | None = None
    nodata: float | None = None
    georeference: Georeference | None = None
    envi_entries: dict[str, str] | None = None

    def __post_init__(self) -> None:
        attributes = vars(self)  # the dataclass is frozen, so assign through __dict__
        attributes["data"], attributes["nodata"] = _normalize_array(self.data, self.nodata)
        _check_array(self.data)
        for name, dtype in PER_BAND_DTYPES.items():
            if attributes[name] is not None:
                attributes[name] = np.asarray(attributes[name], dtype).ravel()
        if self.band_names is not None:
            attributes["band_names"] = tuple(map(str, self.band_names))
        band_count = self.data.shape[2]
        for name in (*PER_BAND_DTYPES, "band_names"):
            if attributes[name] is not None and len(attributes[name]) != band_count:
                raise InputError(f"{name} has {len(attributes[name])} values, but the cube has {band_count} bands")

    def __repr__(self) -> str:
        return f"Cube({', '.join([describe_array(self.data), *self.metadata()])})"

    def valid(self) -> np.ndarray:
        """Compute the mask of valid values.

        Returns:
            Boolean array of shape (H, W, C). It is False at `nodata`, NaN, infinity and magnitudes of 1e30 or more,
                which are undeclared fill values.

        Examples:
            >>> import numpy as np
            >>> from hsrblocks import Cube
            >>> Cube(np.array([[[0.5, np.nan, -9999]]]), nodata=-9999).valid()
            array([[[ True, False, False]]])
        """
        return compute_valid_mask(self.data, self.nodata)

    def metadata(self) -> dict[str, Any]:
        """Collect the metadata fields.

        Returns:
            Every field except `data` that is not None, by name.

        Examples:
            >>> import numpy as np
            >>> from hsrblocks import Cube
            >>> Cube(np.zeros((2, 2, 3)), units="W/m2/sr", nodata=-1).metadata()
            {'units': 'W/m2/sr', 'nodata': -1}
        """
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "data"}
        return {name: value for name, value in values.items() if value is not None}

    def window(self, rows: slice, columns: slice) -> "Cube":
        """Crop the cube spatially. For a cube from `open_cube`, this reads the window from disk.

        Args:
            rows: Range of rows, with any step.
            columns: Range of columns, with any step.

        Returns:
            An in-memory cube with the same metadata, and a georeference in which each pixel keeps its center.

        Examples:
            >>> import numpy as np
            >>> from hsrblocks import Cube
            >>> Cube(np.zeros((20, 30, 3))).window(slice(0, 8), slice(10, None))
            Cube(8 x 20 x 3 float64)
        """
        height, width, _ = self.data.shape
        row_range = range(height)[rows]
        column_range = range(width)[columns]
        georeference = self.georeference and self.georeference.regrid(
            top=row_range.start, left=column_range.start, row_step=row_range.step, column_step=column_range.step
        )
        # File readers support only positive steps, so a reversed axis is flipped after it is read.
        row_sign = np.sign(row_range.step)
        column_sign = np.sign(column_range.step)
        data = self.data[_to_slice(row_range[::row_sign]), _to_slice(column_range[::column_sign])]
        return replace(self, data=data[::row_sign, ::column_sign], georeference=georeference)


def describe_array(data: Any) -> str:
    """Format the shape and dtype of `data`, as in "20 x 30 x 3 int16"."""
    return f"{' x '.join(map(str, data.shape))} {data.dtype.name}"


def find_non_constant_bands(values: np.ndarray) -> np.ndarray:
    """Return a mask (C,) of the bands of `values` (H, W, C) that have at least two distinct values other than NaN."""
    return np.fmax.reduce(values, (0, 1)) > np.fmin.reduce(values, (0, 1))


def check_fits_in_memory(data: Any) -> None:
    """Raise an `InputError` if `data` is larger than `MAX_IN_MEMORY_BYTES`."""
    if data.nbytes > MAX_IN_MEMORY_BYTES:
        raise InputError(
            f"{describe_array(data)} requires {data.nbytes / 1e9:,.0f} GB, which exceeds the limit of "
            f"{MAX_IN_MEMORY_BYTES / 1e9:.0f} GB for an in-memory cube; `hsrblocks upscale` streams from disk to disk"
        )


def _to_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)


def _normalize_array(data: Any, nodata: float | None) -> tuple[Any, float | None]:
    """Return `data` as an unmasked array in native byte order, and the nodata value that marks its masked elements."""
    if isinstance(data, LazyArray):
        return data, nodata
    if np.ma.is_masked(data):
        nodata = np.nan if nodata is None else nodata
        data = replace_masked_values(data, nodata)
    data = np.asarray(data)
    return data.astype(np.uint8 if data.dtype == bool else data.dtype.newbyteorder("="), copy=False), nodata


def _check_array(data: Any) -> None:
    if len(data.shape) != 3 or 0 in data.shape:
        raise InputError(f"expected data of shape (rows, columns, bands), each at least 1, got shape {data.shape}")
    if data.dtype.kind not in "iuf" or data.dtype.itemsize > 8:
        raise InputError(f"expected data of an integer or floating-point dtype up to 64 bits, got {data.dtype.name}")
    height, width, band_count = data.shape
    if max(height, width) > MAX_SIZE_PIXELS or band_count > MAX_BANDS:
        raise InputError(
            f"{describe_array(data)} exceeds the limit of {MAX_SIZE_PIXELS:,} rows or columns and {MAX_BANDS:,} bands"
        )
