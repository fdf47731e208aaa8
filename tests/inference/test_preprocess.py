"""Detection and removal of hot pixels and noisy bands."""

import numpy as np
import pytest
import torch

from hsrblocks import Cube, super_resolve
from hsrblocks.inference.preprocess import detect_hot_pixels, detect_noisy_bands
from tests.cubes import FunctionNetwork, make_scene, make_small_model


def test_detect_hot_pixels_finds_isolated_outliers_but_not_bright_objects():
    image = torch.from_numpy(make_scene(60, 60, 3))
    image[0, 0, 0] = 1e4  # in a corner
    image[10, 20:22, 1] = 1e4  # a pair
    image[30, 59, 2] = -1e4  # negative, on an edge
    image[40:42, 40:42] = 1e4  # a 2x2 object
    psf = torch.tensor([0.1, 1, 0.1])
    image[50:53, 10:13, 0] += 1e4 * torch.outer(psf, psf)  # a point source
    assert detect_hot_pixels(image).tolist() == [[0, 0, 0], [10, 20, 1], [10, 21, 1], [30, 59, 2]]


def test_detect_hot_pixels_uses_higher_threshold_for_multiband_outliers():
    image = torch.rand(40, 40, 6)
    image[5, 5] = 6  # all bands, below the multiband threshold
    image[15, 15, 2] = 6
    image[25, 25, 5] = 6
    image[35, 35, :2] = 20  # two bands, above the multiband threshold
    assert detect_hot_pixels(image).tolist() == [[15, 15, 2], [25, 25, 5], [35, 35, 0], [35, 35, 1]]


def test_detect_noisy_bands_finds_noise_and_stripes_only_in_structured_scene():
    image = torch.from_numpy(make_scene(40, 40))
    image[..., 2] = torch.rand(40, 40)
    image[..., 3] = torch.arange(40) % 2
    image[..., 4] = 7
    assert detect_noisy_bands(image).nonzero().flatten().tolist() == [2, 3]
    assert not detect_noisy_bands(torch.rand(40, 40, 12)).any()


def test_noisy_bands_are_upsampled_bicubically_and_do_not_affect_other_bands():
    model = make_small_model()
    data = make_scene(30, 30)
    noisy_bands = np.random.default_rng(0).uniform(1e4, 2e4, (30, 30, 3)).astype(np.float32)
    high_res = super_resolve(Cube(np.concatenate([data, noisy_bands], -1)), model).data
    np.testing.assert_allclose(high_res[..., :12], super_resolve(data, model), atol=0.01)
    np.testing.assert_allclose(high_res[..., 12:], super_resolve(noisy_bands, FunctionNetwork()), rtol=1e-5)


@pytest.mark.parametrize("bands", [slice(3, 4), slice(None)])
def test_hot_pixel_affects_only_its_own_block(bands):
    model = make_small_model()
    outputs = []
    for hot_value in (1e3, 1e6):
        data = make_scene(30, 30)
        data[15, 15, bands] = hot_value
        high_res = super_resolve(Cube(data), model).data
        assert high_res[30, 30, 3] > hot_value / 2
        high_res[30:32, 30:32, bands] = 0
        outputs.append(high_res)
    np.testing.assert_allclose(*outputs, atol=0.01)


def test_faults_are_reported_and_kept_without_corrections(caplog):
    data = make_scene(30, 30)
    data[..., 7] = np.random.default_rng(0).uniform(100, 200, (30, 30))
    data[15, 15, 3] = 1e4
    data[:, :12] = np.nan
    model_inputs = []
    model = FunctionNetwork()
    model.register_forward_pre_hook(lambda _, inputs: model_inputs.append(inputs[0][0].permute(1, 2, 0)))
    model.eval()

    super_resolve(Cube(data), model, corrections=False)
    assert not caplog.text
    np.testing.assert_array_equal(model_inputs[0][:, 12:], data[:, 12:])
    super_resolve(Cube(data), model)
    assert "hot values excluded from the model: 1; noisy bands excluded from the model: 1 (index 7)" in caplog.text
    assert model_inputs[1].max() <= 100
