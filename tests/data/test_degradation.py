import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from hsrblocks.data.degradation import Degradation
from hsrblocks.errors import InputError, ShapeError

PSF_OPTIONS = [{"type": "bicubic"}, {"type": "matlab"}, {"type": "box"}, {"type": "gaussian", "fwhm": 1.2}]
SIZES = st.integers(8, 41)


@given(SIZES, SIZES, st.sampled_from([2, 4, 8]))
def test_bicubic_and_box_match_pytorch(height, width, scale):
    x = torch.rand(2, 3, height, width, dtype=torch.float64)
    if min(height, width) >= 2 * scale:  # PyTorch's result is incorrect for an output one pixel wide
        expected = F.interpolate(x, scale_factor=1 / scale, mode="bicubic", antialias=True)
        torch.testing.assert_close(Degradation()(x, scale), expected)
    torch.testing.assert_close(Degradation(type="box")(x, scale), F.avg_pool2d(x, scale))


def test_matlab_matches_imresize_taps_and_symmetric_padding():
    taps = np.array([-3, -9, 29, 111, 111, 29, -9, -3]) / 256  # Keys' cubic kernel, stretched by 2
    x = np.random.default_rng(0).random((10, 14))
    expected = ndimage.correlate(x, np.outer(taps, taps), mode="reflect")[1::2, 1::2]
    np.testing.assert_allclose(Degradation(type="matlab")(torch.tensor(x)[None, None], 2)[0, 0], expected)


@pytest.mark.parametrize("scale", [2, 3, 4, 8])
def test_paper_degradation_matches_scipy(scale):
    x = np.random.default_rng(0).random((24, 48))
    expected = ndimage.gaussian_filter(x, 0.5, radius=1, mode="mirror")[::scale, ::scale]
    degradation = Degradation(type="gaussian", sigma=0.5, size=3, phase="corner")
    np.testing.assert_allclose(degradation(torch.tensor(x)[None, None], scale)[0, 0], expected)


def test_fwhm_is_in_low_res_pixels():
    impulses = torch.eye(63, dtype=torch.float64)[:, None, None].expand(-1, 1, 3, -1)
    response = Degradation(type="gaussian", fwhm=2)(impulses, 3)[:, 0, 0, 10]
    assert response.argmax() == 31
    assert (response[[28, 34]] / response[31]).tolist() == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize("psf_options", PSF_OPTIONS)
@pytest.mark.parametrize("scale", [2, 3, 4, 8])
@pytest.mark.parametrize("phase", ["centre", "corner"])
def test_phase_sets_sample_positions(psf_options, scale, phase):
    ramp = torch.arange(12.0 * scale, dtype=torch.float64).expand(1, 1, scale, -1)
    degradation = Degradation(**psf_options, phase=phase)
    low_res = degradation(ramp, scale)
    expected_offset = (scale - 1) / 2 if phase == "centre" else 0
    assert low_res[0, 0, 0, 5].item() == pytest.approx(5 * scale + expected_offset)
    upsampled = degradation.upsample_aligned(low_res, scale)
    assert (upsampled - ramp)[..., 5 * scale : 6 * scale].mean().item() == pytest.approx(0, abs=1e-9)


@given(st.sampled_from(PSF_OPTIONS), st.integers(4, 12), st.integers(4, 12), st.sampled_from(["centre", "corner"]))
def test_degradation_preserves_constant_image_under_autocast(psf_options, height, width, phase):
    with torch.autocast("cpu", torch.bfloat16):
        low_res = Degradation(**psf_options, phase=phase)(torch.full((1, 2, height, width), 1234), 4)
    torch.testing.assert_close(low_res, torch.full((1, 2, height // 4, width // 4), 1234.0))


def test_noise_matches_snr_per_band_and_uses_generator():
    x = torch.tensor([1.0, 1000.0])[None, :, None, None].expand(1, 2, 256, 256)
    degradation = Degradation(type="box", snr=20)
    low_res = degradation(x, 2, torch.Generator().manual_seed(1))
    assert torch.equal(low_res, degradation(x, 2, torch.Generator().manual_seed(1)))
    assert not torch.equal(low_res, degradation(x, 2, torch.Generator().manual_seed(2)))
    assert low_res.std((2, 3))[0].tolist() == pytest.approx([0.1, 100], rel=0.03)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"type": "gaussian"}, "either sigma"),
        ({"type": "gaussian", "sigma": 1, "fwhm": 1}, "either sigma"),
        ({"type": "box", "sigma": 1}, "require type 'gaussian', got type 'box'"),
        ({"sigm": 1}, "Did you mean 'sigma'"),
        ({"phase": "middle"}, "phase: Input should be 'centre' or 'corner'"),
    ],
)
def test_degradation_rejects_invalid_options(values, message):
    with pytest.raises(InputError, match=message):
        Degradation.from_mapping(values, "degradation")


def test_degradation_rejects_image_smaller_than_scale():
    with pytest.raises(ShapeError, match=r"got shape \(1, 1, 3, 8\) and scale=4"):
        Degradation()(torch.rand(1, 1, 3, 8), 4)
