"""Tests of the baseline networks, and of their layers against reference implementations."""

import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import deform_conv2d

from hsrblocks import create_model, load_model, save_model
from hsrblocks.errors import InputError, UnavailableError
from hsrblocks.networks.baselines.band_groups import BandGroups
from hsrblocks.networks.baselines.dpir import NonLocal
from hsrblocks.networks.baselines.essaformer import SpectralCorrelationAttention
from hsrblocks.networks.baselines.msdformer import DeformableConv
from tests.support import compute_relative_error

SMALL_OPTIONS = {
    "dpir": {"width": 8},
    "sspsr": {"width": 32, "depth": 1},
    "msdformer": {"width": 24, "depth": 2},
    "swinir": {"width": 12, "groups": 1, "depth": 2},
    "essaformer": {"width": 36},
    "mambair": {"width": 12, "groups": 1, "depth": 2},
}
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
parametrize_baselines = pytest.mark.parametrize("name", SMALL_OPTIONS)


@pytest.fixture
def create_small_model(tmp_path):
    def create_from_spec(name, scale=4, **overrides):
        if name == "swinir":
            pytest.importorskip("spandrel")
        spec_path = tmp_path / "spec.yaml"
        spec_path.write_text(f"extends: {name}")
        return create_model(spec_path, scale=scale, **SMALL_OPTIONS[name] | overrides)

    return create_from_spec


@parametrize_baselines
@pytest.mark.parametrize(
    ("band_count", "scale", "height", "width"),
    [(1, 2, 1, 1), (3, 8, 2, 5), (21, 4, 9, 17), (9, 3, 4, 3), (9, 1, 3, 11)],
)
def test_baseline_accepts_any_band_count_scale_and_size(create_small_model, name, band_count, scale, height, width):
    output = create_small_model(name, scale, in_chans=band_count)(torch.rand(1, band_count, height, width))
    assert output.shape == (1, band_count, scale * height, scale * width)
    assert output.is_contiguous()
    assert output.isfinite().all()


@parametrize_baselines
def test_baseline_runs_inside_spectral_subspace(create_small_model, name):
    output = create_small_model(name)(torch.rand(2, 13, 5, 6))
    assert output.shape == (2, 13, 20, 24)
    assert output.isfinite().all()


@parametrize_baselines
def test_baseline_processes_batch_samples_independently(create_small_model, name):
    model = create_small_model(name, in_chans=21).eval()
    x = torch.rand(3, 21, 5, 10)
    assert compute_relative_error(model(x)[1:2], model(x[1:2])) < 1e-5


@parametrize_baselines
@pytest.mark.parametrize("device", DEVICES)
def test_baseline_has_accurate_output_and_finite_gradients_under_autocast(create_small_model, name, device):
    model = create_small_model(name, in_chans=21).to(device)
    x = torch.rand(2, 21, 6, 9, device=device)
    expected = model.eval()(x)
    with torch.autocast(device, torch.bfloat16):
        assert compute_relative_error(model(x), expected) < 0.05
        model.train()(x).abs().mean().backward()
    for parameter_name, parameter in model.named_parameters():
        assert parameter.grad is not None, parameter_name
        assert parameter.grad.isfinite().all(), parameter_name


@parametrize_baselines
def test_baseline_compiles_and_exports_without_graph_breaks(create_small_model, name):
    model = create_small_model(name, in_chans=11).eval()
    x = torch.rand(2, 11, 5, 9)
    assert compute_relative_error(torch.compile(model, fullgraph=True, backend="eager")(x), model(x)) < 1e-5
    assert compute_relative_error(torch.export.export(model, (x,)).module()(x), model(x)) < 1e-5


@parametrize_baselines
def test_baseline_checkpoint_round_trip_preserves_output(create_small_model, name, tmp_path):
    model = create_small_model(name, in_chans=11)
    x = torch.rand(2, 11, 5, 9)
    model(x)  # updates the running statistics of DPIR's batch normalization
    save_model(model, tmp_path)
    assert torch.equal(load_model(tmp_path)(x), model.eval()(x))


@pytest.mark.parametrize("upsampler", ["pixelshuffledirect", "pixelshuffle"])
@pytest.mark.parametrize(("size", "window"), [((16, 16), 8), ((8, 8), 8), ((13, 21), 8), ((9, 15), 7)])
def test_swinir_matches_spandrel(create_small_model, upsampler, size, window):
    model = create_small_model("swinir", in_chans=5, groups=2, upsampler=upsampler, window=window).eval()
    reference = sys.modules["spandrel.architectures.SwinIR"].SwinIR(
        in_chans=5,
        embed_dim=12,
        depths=[2, 2],
        num_heads=[6, 6],
        window_size=window,
        img_size=4 * window,
        mlp_ratio=2,
        upscale=4,
        upsampler=upsampler,
    )
    for parameter, reference_parameter in zip(model.parameters(), reference.parameters(), strict=True):
        reference_parameter.data = torch.randn_like(reference_parameter) * 0.3
        parameter.data = reference_parameter.data
    x = torch.rand(2, 5, *size)
    assert compute_relative_error(model(x), reference.eval()(x)) < 1e-5


def test_swinir_raises_unavailable_error_without_spandrel(monkeypatch):
    monkeypatch.setitem(sys.modules, "spandrel.architectures.SwinIR", None)
    with pytest.raises(UnavailableError, match="baselines"):
        create_model("swinir_x4")


@pytest.mark.parametrize("size", [(1, 1), (6, 11)])
def test_deformable_conv_matches_torchvision(size):
    layer = DeformableConv(4).double()
    x = torch.randn(2, 4, *size, dtype=torch.float64)
    torch.nn.init.normal_(layer.offsets.weight, std=0.3)
    interleaved_offsets = torch.stack(layer.offsets(x).chunk(2, 1), 2).flatten(1, 2)
    expected = deform_conv2d(x, interleaved_offsets, layer.mix.weight.view(4, 4, 3, 3), padding=1)
    assert compute_relative_error(layer(x), expected) < 1e-12


def test_non_local_block_matches_explicit_attention():
    block = NonLocal(8).eval()
    x = 3 * torch.randn(2, 8, 3, 5)
    q, k, v = block.qkv(x).chunk(3, 1)
    weights = torch.einsum("bcij,bckl->bijkl", q, k).flatten(3).softmax(3)
    attended = torch.einsum("bijp,bcp->bcij", weights, v.flatten(2))
    assert compute_relative_error(block(x), x + block.norm(block.out(attended))) < 1e-5


def test_spectral_correlation_attention_matches_quadratic_form():
    pixel_count = 9
    attention = SpectralCorrelationAttention(6).double()
    x = torch.randn(2, pixel_count, 6, dtype=torch.float64)
    q, k, v = attention.qkv(x).chunk(3, 2)
    q = F.normalize(q - q.mean(2, keepdim=True), dim=2) ** 2
    k = F.normalize(k - k.mean(2, keepdim=True), dim=2) ** 2
    weights = (q / q.norm(dim=2, keepdim=True)) @ (k / k.norm(dim=1, keepdim=True)).mT / pixel_count**0.5
    assert compute_relative_error(attention(x), attention.out(v + weights @ v)) < 1e-6


@given(band_count=st.integers(1, 40), group_size=st.integers(1, 10), group_overlap=st.integers(0, 9))
def test_band_groups_merge_inverts_split(band_count, group_size, group_overlap):
    groups = BandGroups(band_count, group_size, group_overlap % group_size)
    x = torch.rand(2, band_count, 2, 3)
    assert compute_relative_error(groups.merge_groups(groups.split_bands(x)), x) < 1e-6


def test_band_groups_align_last_group_to_last_band():
    groups = BandGroups(16, 8, 2).split_bands(torch.arange(16.0).view(1, 16, 1, 1))
    assert groups.flatten(1).tolist() == [list(range(start, start + 8)) for start in (0, 6, 8)]


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("sspsr", {"group_overlap": 8}, r"group_overlap must be less than group_size \(8\), got 8"),
        ("msdformer", {"width": 64}, r"width must be a multiple of heads \(6\), got 64"),
        ("swinir", {"width": 64}, r"width must be a multiple of heads \(6\), got 64"),
        ("swinir", {"scale": 5, "upsampler": "pixelshuffle"}, "scale must be 3 or a power of 2 .*got 5"),
        ("essaformer", {"width": 30}, "width must be a multiple of 4 at scale 4, got 30"),
        ("mambair", {"drop_path": 1}, "drop_path"),
    ],
)
def test_baseline_raises_on_invalid_option(create_small_model, name, overrides, message):
    with pytest.raises(InputError, match=message):
        create_small_model(name, **overrides)
