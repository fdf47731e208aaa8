"""The inputs from which the stored files in this directory were computed.

They come from `RandomState`, whose stream NumPy keeps fixed, and are integers, so their checksums are portable.
"""

import numpy as np
import torch


def make_cube(seed, height=64, width=40, band_count=5):
    """Return (height, width, bands) in float32: three spectra mixed in 5x5 blocks, plus noise."""
    rng = np.random.RandomState(seed)
    abundances = rng.randint(0, 20, (height // 5 + 1, width // 5 + 1, 3)).repeat(5, 0).repeat(5, 1)[:height, :width]
    spectra = rng.randint(10, 70, (3, band_count))
    return (abundances @ spectra + rng.randint(0, 60, (height, width, band_count))).astype(np.float32)


@torch.no_grad()
def compute_golden_residual(model):
    """Return every seventh value of what `model` adds to bicubic, on an input that spans two subspace windows."""
    low_res = torch.from_numpy(make_cube(7, 35, 6)).permute(2, 0, 1)[None]
    baseline = torch.nn.functional.interpolate(low_res, scale_factor=model.scale, mode="bicubic")
    return (model(low_res) - baseline).flatten()[::7].contiguous()
