import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from hsrblocks import create_model
from hsrblocks.data.degradation import Degradation
from hsrblocks.errors import InputError
from hsrblocks.networks.subspace.conditioning import encode_blur
from hsrblocks.networks.subspace.consistency import enforce_consistency
from tests.cubes import make_scene
from tests.support import compute_relative_error

BLURS = ["bicubic", "matlab", "box", "gaussian,fwhm=0.5", "gaussian,fwhm=1.2"]


def make_conditioned_model(name="hsrmamba_lite_x2", **subspace):
    """Return a small untrained model whose output depends on the blur code."""
    size = {"stages": 1, "depth": 1} if "lite" in name else {"levels": 1}
    model = create_model(name, width=8, subspace={"blur_conditioning": True} | subspace, **size).eval()
    torch.nn.init.normal_(model.blur_embedding.fc2.weight)
    return model.requires_grad_(False)


def make_image(height, width, band_count=24):
    return torch.from_numpy(make_scene(height, width, band_count)).permute(2, 0, 1)[None]


def upsample(low_res, scale):
    return F.interpolate(low_res, scale_factor=scale, mode="bicubic")


def test_compute_mtf_matches_closed_forms():
    frequencies = torch.tensor([0.0, 0.25, 0.5], dtype=torch.float64)
    gaussian = (-((math.pi * 1.2 * frequencies) ** 2) / (4 * math.log(2))).exp()
    actual = Degradation(type="gaussian", fwhm=1.2).compute_mtf(frequencies.tolist(), 8)
    torch.testing.assert_close(actual, gaussian, atol=1e-3, rtol=0)
    box = frequencies.sinc() / (frequencies / 4).sinc()
    torch.testing.assert_close(Degradation(type="box").compute_mtf(frequencies.tolist(), 4), box)


@given(st.sampled_from(BLURS), st.integers(2, 5), st.integers(1, 9), st.integers(1, 9))
def test_compute_matrix_matches_degradation(blur, scale, height, width):
    degradation = Degradation.parse(blur)
    image = torch.rand(1, 2, scale * height, scale * width)
    actual = degradation.compute_matrix(height, scale) @ image @ degradation.compute_matrix(width, scale).T
    torch.testing.assert_close(actual, degradation(image, scale))


@given(st.sampled_from(BLURS), st.sampled_from([2, 4]), st.integers(1, 45), st.integers(1, 45))
def test_consistency_without_noise_removes_mismatch(blur, scale, height, width):
    degradation = Degradation.parse(f"{blur},snr=200")
    low_res = torch.rand(1, 2, height, width)
    prediction = torch.rand(1, 2, scale * height, scale * width)
    mismatch_before = degradation(prediction, scale) - low_res
    mismatch_after = degradation(enforce_consistency(prediction, low_res, degradation), scale) - low_res
    assert mismatch_after.norm() < 0.1 * mismatch_before.norm()


@pytest.mark.parametrize("snr_option", ["", ",snr=20"], ids=["estimated", "stated"])
def test_consistency_does_not_amplify_noise(snr_option):
    prediction = torch.ones(1, 30, 80, 80)
    low_res = 1 + 0.1 * torch.randn(1, 30, 20, 20)
    corrections = [
        enforce_consistency(prediction, low_res, Degradation.parse(f"gaussian,fwhm=1.2{option}")) - prediction
        for option in (snr_option, ",snr=200")
    ]
    assert corrections[0].norm() < 0.3 * corrections[1].norm()


def test_consistency_is_local_and_independent_of_band_units():
    degradation = Degradation(type="gaussian", fwhm=2)
    low_res = make_image(60, 20)
    prediction = upsample(low_res, 2)
    expected = enforce_consistency(prediction, low_res, degradation)
    cropped = enforce_consistency(prediction[:, :, 20:100], low_res[:, :, 10:50], degradation)
    assert compute_relative_error(cropped[:, :, 24:-24], expected[:, :, 44:76]) < 1e-6
    units = torch.logspace(-20, 25, 24)[:, None, None]
    actual = enforce_consistency(prediction * units, low_res * units, degradation) / units
    assert compute_relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("blur", BLURS)
def test_known_blur_output_degrades_to_input(blur):
    model = make_conditioned_model()
    degradation = Degradation.parse(blur)
    low_res = degradation(make_image(76, 20), 2)
    assert compute_relative_error(degradation(model(low_res), 2), low_res) > 5e-3
    assert compute_relative_error(degradation(model(low_res, blur=blur), 2), low_res) < 2e-3
    assert torch.equal(model(low_res, blur=blur), model(low_res, blur=degradation))


@pytest.mark.parametrize("name", ["hsrmamba_lite_x2", "hsrmamba_x2"])
def test_auto_blur_equals_model_without_conditioning(name):
    model = make_conditioned_model(name)
    unconditioned = make_conditioned_model(name)
    unconditioned.load_state_dict(model.state_dict())
    unconditioned.blur_embedding = None
    low_res = make_image(9, 7)
    assert torch.equal(model(low_res, blur="auto"), unconditioned(low_res))
    baseline = upsample(low_res, 2)
    assert compute_relative_error(model(low_res) - baseline, unconditioned(low_res) - baseline) > 1e-3


def test_each_sample_of_each_window_gets_its_blur_code():
    model = make_conditioned_model(window=8, overlap=2)
    low_res = make_image(14, 8).expand(2, -1, -1, -1)
    blur_codes = torch.stack([encode_blur(Degradation.parse(blur), 2) for blur in ("box", "gaussian,fwhm=2")])
    expected = torch.cat([model(low_res[:1], blur_code=blur_code[None]) for blur_code in blur_codes])
    assert compute_relative_error(expected[0], expected[1]) > 1e-3
    assert compute_relative_error(model(low_res, blur_code=blur_codes), expected) < 1e-5


@pytest.mark.parametrize("blur", ["gaussian,fwhm=2.1", "gaussian,sigma=0.1", "gaussian,sigma=2", "box,phase=corner"])
def test_blur_outside_trained_range_raises_with_range(blur):
    model = make_conditioned_model()
    assert not model.supports_blur(Degradation.parse(blur))
    with pytest.raises(InputError, match=r"blur: expected phase centre .* fwhm from 0.25 to 2.0"):
        model(make_image(4, 4), blur=blur)


def test_fine_tuned_blur_is_supported_outside_pretraining_range():
    model = make_conditioned_model()
    model.provenance = {"degradation": {"type": "gaussian", "fwhm": 3, "phase": "corner"}}
    assert model.supports_blur(Degradation.parse("gaussian,fwhm=3,phase=corner,snr=40"))
    assert not model.supports_blur(Degradation())


def test_invalid_blur_arguments_raise():
    low_res = make_image(4, 4)
    with pytest.raises(InputError, match="without blur conditioning"):
        create_model("hsrmamba_lite_x2")(low_res, blur="box")
    with pytest.raises(InputError, match=r"blur: expected a Degradation, .* got 1.2"):
        make_conditioned_model()(low_res, blur=1.2)
    with pytest.raises(InputError, match="SSPSR does not support blur_conditioning"):
        create_model("sspsr_x2", subspace={"blur_conditioning": True})
