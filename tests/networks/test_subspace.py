"""Tests of `SpectralSubspace`: its invariances, its windows, and the PSNR of the bundled weights on real scenes."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from hsrblocks import create_model, list_models, read_cube
from hsrblocks.data.degradation import Degradation
from hsrblocks.errors import InputError
from hsrblocks.networks import CoarseGridNetwork, SpectralSubspace
from hsrblocks.networks.subspace.windows import WindowGrid, crop_window
from tests.support import compute_relative_error

DEFAULT_DEGRADATION = Degradation()
DEGRADATIONS = [DEFAULT_DEGRADATION, Degradation(type="box"), Degradation(type="gaussian", fwhm=1.2)]
MIN_PSNR_GAIN_DB = 0.3

MOSAIC_GRID_SIZE = 4
TILE_SIZE_PIXELS = 96
TILE_MARGIN_PIXELS = 16
DARK_TILE_GAIN = 0.05


@pytest.fixture(scope="module")
def model():
    return create_model("hsrmamba_x4", pretrained=True).requires_grad_(False)


def make_cube(band_count=20, height=12, width=9, batch_size=1):
    """Return a linear mixture of 10 random spectra with geometrically decaying abundances."""
    abundances = torch.rand(batch_size, 10, height, width) * 0.6 ** torch.arange(10.0)[:, None, None]
    return F.conv2d(abundances, torch.randn(band_count, 10, 1, 1)) + 3


def load_scene(path, size_multiple=8):
    """Load an .npz cube as (1, C, H, W), with H and W cropped to a multiple of `size_multiple`."""
    scene = torch.from_numpy(np.load(path)["cube"].astype(np.float32)).permute(2, 0, 1)[None]
    height, width = scene.shape[2:]
    return scene[..., : height - height % size_multiple, : width - width % size_multiple]


@torch.no_grad()
def compute_errors(model, target, degradation=DEFAULT_DEGRADATION):
    """Degrade `target`, and return the error images of the model and of bicubic upsampling."""
    low_res = degradation(target, model.scale)
    return model(low_res) - target, F.interpolate(low_res, target.shape[2:], mode="bicubic") - target


def compute_psnr_gain(model_error, bicubic_error):
    """Return the model's PSNR minus bicubic's in dB, averaged over bands."""
    return 10 * (bicubic_error.square().mean((2, 3)) / model_error.square().mean((2, 3))).log10().mean().item()


def compute_interior_psnr_gain(errors, row=0, column=0):
    """Return the PSNR gain within the mosaic tile at (`row`, `column`), excluding its margin."""
    top = row * TILE_SIZE_PIXELS + TILE_MARGIN_PIXELS
    left = column * TILE_SIZE_PIXELS + TILE_MARGIN_PIXELS
    size = TILE_SIZE_PIXELS - 2 * TILE_MARGIN_PIXELS
    return compute_psnr_gain(*[error[..., top : top + size, left : left + size] for error in errors])


def assert_exceeds_bicubic(model, target):
    for degradation in DEGRADATIONS:
        assert compute_psnr_gain(*compute_errors(model, target, degradation)) > MIN_PSNR_GAIN_DB, degradation


@pytest.mark.parametrize(
    ("band_count", "height", "width"), [(1, 1, 1), (1, 5, 4), (3, 1, 7), (425, 3, 3), (31, 40, 35)]
)
def test_subspace_accepts_any_band_count_and_size(model, band_count, height, width):
    output = model(make_cube(band_count, height, width))
    assert output.shape == (1, band_count, 4 * height, 4 * width)
    assert output.isfinite().all()


@pytest.mark.parametrize("gain", [1e-20, 1e-4, 3.0, 65535.0, 1e25])
def test_subspace_is_equivariant_to_global_gain(model, gain):
    x = make_cube(height=36)
    assert compute_relative_error(model(gain * x) / gain, model(x)) < 1e-5


@pytest.mark.parametrize("band_count", [20, 103])
def test_subspace_is_equivariant_to_band_gain_offset_and_order(model, band_count):
    x = make_cube(band_count)
    gains = torch.randn(band_count, 1, 1).exp()
    offsets = torch.randn(band_count, 1, 1)
    permutation = torch.randperm(band_count)
    actual = model((x * gains + offsets)[:, permutation])
    expected = (model(x) * gains + offsets)[:, permutation]
    assert compute_relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("distractor", ["low_frequency", "bright_pixel"])
def test_first_component_follows_texture_despite_stronger_distractor(model, distractor):
    texture_spectrum, distractor_spectrum = torch.randn(2, 60, 1, 1).sign()
    hann_window = torch.hann_window(32, periodic=False)
    distractor_images = {
        "low_frequency": 20 * torch.outer(hann_window, hann_window),
        "bright_pixel": F.pad(torch.full((1, 1), 100.0), (9, 22, 15, 16)),
    }
    x = texture_spectrum * torch.randn(32, 32) + distractor_spectrum * distractor_images[distractor]
    _, basis, _ = model.prepare(x[None])
    assert F.cosine_similarity(basis[0, 0], texture_spectrum.flatten(), 0).abs() > 0.95


def test_first_component_is_oriented_by_brightness_when_skewness_is_near_zero(model):
    x = (1 + torch.rand(8, 10, 1, 1)) * (torch.rand(8, 1, 32, 32) < 0.5)
    _, basis, _ = model.prepare(x)
    assert (basis[:, 0] > 0).all()


@pytest.mark.parametrize("level", [0.0, 0.1, -3e4])
def test_subspace_preserves_constant_scene(model, level):
    spectrum = torch.rand(1, 7, 1, 1) * level
    torch.testing.assert_close(model(spectrum.expand(1, 7, 5, 40)), spectrum.expand(1, 7, 20, 160), rtol=1e-6, atol=0)


def test_subspace_preserves_constant_region_of_one_band(model):
    x = make_cube(band_count=40, height=24)
    x[:, 5, 12:] = 3
    assert (model(x)[:, 5, 64:] - 3).abs().max() < 1e-5


@pytest.mark.parametrize("height", [12, 40])
def test_subspace_processes_batch_samples_independently(model, height):
    x = make_cube(height=height, batch_size=3) * torch.tensor([1, 1e4, 0])[:, None, None, None]
    for sample, actual in zip(x.split(1), model(x).split(1), strict=True):
        assert compute_relative_error(actual, model(sample)) < 1e-5


def test_subspace_is_invariant_to_eigenvector_signs(model, monkeypatch):
    x = make_cube()
    expected = model(x)
    original_eigh = torch.linalg.eigh
    applied_signs = []

    def compute_eigh_with_random_signs(matrix):
        eigenvalues, eigenvectors = original_eigh(matrix)
        signs = torch.randn(eigenvectors.shape[-1]).sign()
        applied_signs.extend(signs.tolist())
        return eigenvalues, eigenvectors * signs

    monkeypatch.setattr(torch.linalg, "eigh", compute_eigh_with_random_signs)
    torch.testing.assert_close(model(x), expected)
    assert -1 in applied_signs


@pytest.mark.parametrize(
    "x",
    [make_cube(), make_cube(band_count=2), make_cube(height=40), torch.ones(1, 4, 6, 6)],
    ids=lambda x: str(x.shape),
)
def test_subspace_backpropagates_finite_gradients(x):
    model = create_model("hsrmamba_x4", pretrained=True).train()
    x = x.clone().requires_grad_()
    model(x).square().mean().backward()
    assert all(leaf.grad.isfinite().all() for leaf in (x, *model.parameters()))
    if x.std() > 0:  # a constant input has no residual, so its parameter gradients are zero
        assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_subspace_raises_on_non_finite_input(model, value):
    with pytest.raises(InputError, match=r"NaN or infinite values.*hsrblocks\.super_resolve"):
        model(make_cube().index_fill(2, torch.tensor(3), value))


def test_subspace_raises_on_overlap_above_half_window():
    with pytest.raises(InputError, match=r"overlap must be at most half of window \(12\), got 7"):
        SpectralSubspace(CoarseGridNetwork, 2, window=12, overlap=7)


def test_prepared_forward_matches_plain_forward(model):
    x = make_cube(batch_size=2)
    assert torch.equal(model(x, *model.prepare(x)), model(x))


def test_prepared_forward_raises_on_multiple_windows(model):
    x = make_cube(height=40)
    with pytest.raises(InputError, match=r"one window \(32x32 low-resolution pixels\), got 40x9"):
        model(x, *model.prepare(x))


@given(height=st.integers(1, 120), width=st.integers(1, 120), max_size=st.integers(4, 40), overlap=st.integers(0, 20))
def test_window_blend_weights_sum_to_one(height, width, max_size, overlap):
    windows = WindowGrid(height, width, max_size, min(overlap, max_size // 2))
    weight_sum = torch.zeros(1, 1, 2 * height, 2 * width)
    for window in itertools.chain.from_iterable(windows.iterate_batches(500)):
        crop_window(weight_sum, window, 2).add_(windows.compute_blend_weights(window, 2))
        assert max(crop_window(weight_sum, window).shape) <= max_size
    torch.testing.assert_close(weight_sum, torch.ones_like(weight_sum))


@pytest.mark.parametrize("name", list_models(pretrained=True))
def test_bundled_weights_exceed_bicubic_on_test_scenes(name, real_data):
    model = create_model(name, pretrained=True)
    for scene_name in ("indian_pines", "jasper_ridge"):
        assert_exceeds_bicubic(model, load_scene(real_data / "test" / f"{scene_name}.npz"))


@pytest.mark.parametrize("name", list_models(pretrained=True))
def test_bundled_weights_exceed_bicubic_on_defocused_laboratory_scene(name, real_data):
    """A model that attributes the scene's defocus to the degradation oversharpens, and fails this test."""
    values = read_cube(real_data / "files/corn-kernel-hyperspectral.raw").data[:24, :40].astype(np.float32)
    assert_exceeds_bicubic(create_model(name, pretrained=True), torch.from_numpy(values).permute(2, 0, 1)[None])


def test_mosaic_overall_gain_exceeds_mean_standalone_gain_and_tile_interiors_exceed_bicubic(model, real_data):
    """Check two PSNR gains over bicubic on a 4x4 mosaic in which alternate tiles are 20 times darker.

    1. The gain over the whole mosaic exceeds the mean gain of the tiles super-resolved separately. The former pools
       the squared error, so it is dominated by the bright tiles and the edges between tiles.
    2. The gain in the interior of every tile of the mosaic is positive.

    This does not check that a tile scores as well in the mosaic as it does separately: on average it scores lower.
    Run with -s to print the values that docs/weights.md reports.
    """
    scenes = [
        load_scene(real_data / "train" / f"{name}.npz")[:, 10:180:4, :TILE_SIZE_PIXELS, :TILE_SIZE_PIXELS]
        for name in ("san_diego", "abu_urban_1", "abu_urban_2")
    ]
    tiles = {}
    for row, column in np.ndindex(MOSAIC_GRID_SIZE, MOSAIC_GRID_SIZE):
        gain = 1 if (row + column) % 2 else DARK_TILE_GAIN
        tiles[row, column] = scenes[(row + column) % len(scenes)] * gain
    grid_indices = range(MOSAIC_GRID_SIZE)
    mosaic = torch.cat([torch.cat([tiles[row, column] for column in grid_indices], 3) for row in grid_indices], 2)

    mosaic_errors = compute_errors(model, mosaic)
    standalone_errors = [compute_errors(model, tile) for tile in tiles.values()]

    overall_gain = compute_psnr_gain(*mosaic_errors)
    mean_standalone_gain = np.mean([compute_psnr_gain(*errors) for errors in standalone_errors])
    interior_gains = [compute_interior_psnr_gain(mosaic_errors, row, column) for row, column in tiles]
    standalone_interior_gains = [compute_interior_psnr_gain(errors) for errors in standalone_errors]
    print(
        f"PSNR gain in dB: whole mosaic {overall_gain:.2f}, whole tiles separately {mean_standalone_gain:.2f}; "
        f"tile interiors in the mosaic {np.mean(interior_gains):.2f} (minimum {min(interior_gains):.2f}), "
        f"separately {np.mean(standalone_interior_gains):.2f}"
    )
    assert overall_gain > mean_standalone_gain
    assert min(interior_gains) > 0
