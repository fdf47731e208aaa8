"""Georeferencing: the mapping from pixel coordinates to map coordinates."""

from dataclasses import dataclass, replace
from typing import Any

AFFINE_COEFFICIENT_COUNT = 6


@dataclass(frozen=True)
class Georeference:
    """An affine geotransform or, for an unrectified scene, ground control points or an RPC sensor model.

    Args:
        transform: Coefficients (a, b, c, d, e, f) in rasterio's order, or a `rasterio.Affine`. The top left corner of
            a pixel is at `x = a * column + b * row + c` and `y = d * column + e * row + f`.
        crs: Coordinate reference system, as WKT or an identifier such as "EPSG:32611".
        control_points: One tuple (row, column, x, y, z) per ground control point.
        rpcs: Rational polynomial coefficients, with the keys of `rasterio.rpc.RPC.to_dict`.

    Examples:
        >>> from hsrblocks.data.georeference import Georeference
        >>> georeference = Georeference((30, 0, 500_000, 0, -30, 4_100_000), "EPSG:32611")
        >>> georeference.regrid(scale=4).transform
        (7.5, 0.0, 500000.0, 0.0, -7.5, 4100000.0)
    """

    transform: tuple[float, ...] | None = None
    crs: str | None = None
    control_points: tuple[tuple[float, ...], ...] = ()
    rpcs: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.transform is not None:  # rasterio.Affine also iterates over the constant last row of its 3x3 matrix
            vars(self)["transform"] = tuple(map(float, tuple(self.transform)[:AFFINE_COEFFICIENT_COUNT]))
        if self.crs is not None:
            vars(self)["crs"] = str(self.crs)

    def regrid(
        self, scale: int = 1, top: int = 0, left: int = 0, *, row_step: int = 1, column_step: int = 1
    ) -> "Georeference":
        """Return the georeference of the image after slicing and upsampling.

        Args:
            scale: Upsampling factor.
            top: Row of the original image at which the slice starts.
            left: Column of the original image at which the slice starts.
            row_step: Step of the row slice. Each selected pixel keeps the map coordinates of its center.
            column_step: Step of the column slice.

        Returns:
            A georeference that maps the new pixel grid to the same map coordinates.
        """
        # The corner of the new grid, in the pixel coordinates of the original image.
        origin_row = top + (1 - row_step) / 2
        origin_column = left + (1 - column_step) / 2
        row_zoom = scale / row_step
        column_zoom = scale / column_step
        transform = self.transform
        if transform:
            a, b, c, d, e, f = transform
            x = c + a * origin_column + b * origin_row
            y = f + d * origin_column + e * origin_row
            transform = (a / column_zoom, b / row_zoom, x, d / column_zoom, e / row_zoom, y)
        rpcs = self.rpcs and dict(self.rpcs)
        if rpcs:
            for axis, origin, zoom in (("line", origin_row, row_zoom), ("samp", origin_column, column_zoom)):
                # RPC offsets are relative to the first pixel's center.
                rpcs[f"{axis}_off"] = (rpcs[f"{axis}_off"] - origin + 0.5) * zoom - 0.5
                rpcs[f"{axis}_scale"] *= zoom
        control_points = tuple(
            ((row - origin_row) * row_zoom, (column - origin_column) * column_zoom, *xyz)
            for row, column, *xyz in self.control_points
        )
        return replace(self, transform=transform, control_points=control_points, rpcs=rpcs)
