"""Synthetic scenes and small models for the I/O and inference tests."""

import numpy as np
import rasterio
import scipy.ndimage
import torch

from hsrblocks import Cube, create_model
from hsrblocks.data.georeference import Georeference
from hsrblocks.networks import Network
from hsrblocks.ops.bicubic import upsample_bicubic

UTM = Georeference((30, 0, 500_000, 0, -30, 4_100_000), "EPSG:32611")

# Pixels of 2.7 m, rotated by -66 degrees.
COSINE = 2.7 * np.cos(np.radians(-66))
SINE = 2.7 * np.sin(np.radians(-66))
ROTATED = Georeference((COSINE, SINE, 736_600, SINE, -COSINE, 4_078_126), "EPSG:32612")


def make_scene(rows=20, columns=24, bands=12, dtype="float32", peak=100, seed=0):
    """Return a linear mixture of four smooth spectra with slight noise, in the range [0.1 * peak, peak]."""
    rng = np.random.default_rng(seed)
    abundances = scipy.ndimage.gaussian_filter(rng.random((rows, columns, 4)), (1, 1, 0)) ** 4
    endmembers = scipy.ndimage.gaussian_filter1d(rng.random((4, bands)), 2)
    values = abundances @ endmembers * rng.normal(1, 0.002, (rows, columns, bands))
    return (peak * (0.1 + 0.9 * values / values.max())).astype(dtype)


def make_cube_with_metadata(data, **overrides):
    """Return a cube with every metadata field set."""
    band_indices = np.arange(data.shape[2])
    fields = {
        "wavelengths": 400.125 + 9.7 * band_indices,
        "wavelength_units": "Nanometers",
        "fwhm": 5 + band_indices / 7,
        "band_names": [f"Kanal ä {index}" for index in band_indices],
        "good_bands": band_indices != 1,
        "scales": 1e-4 * (1 + band_indices),
        "offsets": -0.1 * (1 + band_indices),
        "units": "W/m2/sr",
        "reflectance_scale": 10_000.0,
        "nodata": 0.0,
        "georeference": UTM,
    }
    return Cube(data, **fields | overrides)


def assert_same_metadata(actual, expected):
    assert actual.metadata().keys() == expected.metadata().keys()
    for name, value in expected.metadata().items():
        if name == "georeference":
            np.testing.assert_allclose(actual.georeference.transform, value.transform, atol=1e-8)
            assert rasterio.CRS.from_user_input(actual.georeference.crs) == rasterio.CRS.from_user_input(value.crs)
        else:
            np.testing.assert_array_equal(getattr(actual, name), value, name)


def upsample_nearest(low_res, scale):
    """Upsample an (H, W, ...) array by pixel replication."""
    return low_res.repeat(scale, 0).repeat(scale, 1)


def make_small_model(scale=2, **overrides):
    """Return an untrained network with a nonzero residual, and windows small enough for a small scene to be tiled."""
    overrides.setdefault("subspace", {"window": 12, "overlap": 4})
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return create_model(f"hsrmamba_lite_x{scale}", width=8, stages=1, depth=1, **overrides).eval()


class FunctionNetwork(Network):
    """Stub network that returns `function(x, scale)`, which is bicubic upsampling by default."""

    def __init__(self, scale=2, function=upsample_bicubic, in_chans=None):
        super().__init__(in_chans, scale)
        self.function = function
        self.unused = torch.nn.Parameter(torch.zeros(1))  # gives the module a device and a dtype

    def forward(self, x):
        return self.function(x, self.scale)
