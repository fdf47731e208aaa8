"""Tiled super-resolution of cubes of any size.

`pipeline.Upscaler` runs five stages, each in its own module:

1. `tiling` splits the scene into overlapping tiles.
2. `preprocess` analyzes the scene once. It then fills the nodata of each tile, and removes hot pixels and noisy bands.
3. `predict` runs the model on the tile.
4. `blending` joins the tile with its neighbors.
5. `postprocess` adds back what step 2 removed, clamps negative values, quantizes the tile to the output dtype, corrects
   the band means and restores the nodata pixels.

The entry points are `arrays.super_resolve` for data in memory and `files.upscale_files` for data on disk.
"""

from hsrblocks.inference.arrays import super_resolve
from hsrblocks.inference.files import UpscaleJob, upscale_files
from hsrblocks.inference.pipeline import DEFAULT_MODELS, Upscaler
from hsrblocks.inference.report import CorrectionReport

__all__ = ["DEFAULT_MODELS", "CorrectionReport", "UpscaleJob", "Upscaler", "super_resolve", "upscale_files"]
