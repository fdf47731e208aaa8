from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from hsrblocks import StripeVSSM, create_model, list_blocks
from hsrblocks.errors import InputError, ShapeError, UnavailableError
from hsrblocks.evaluation.complexity import count, latency, timing
from hsrblocks.evaluation.complexity.resolution import resolve_module
from hsrblocks.ops import fast_paths, scan_backend


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.mark.parametrize("name", ["dpir", "sspsr", "msdformer", "swinir", "essaformer", "hsrmamba_published_no_lfse"])
def test_count_matches_pytorch_flop_counter(name):
    if name == "swinir":
        pytest.importorskip("spandrel")
    model = create_model(f"{name}_x2", in_chans=11).eval()
    shape = (2, 11, 8, 12)
    with fast_paths(False), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(torch.rand(shape))
    macs_by_kind = count(model, shape).macs_by_kind
    actual = sum(macs_by_kind.get(kind, 0) for kind in ("convolution", "linear", "product"))
    assert actual == pytest.approx(counter.get_total_flops() / 2, rel=2e-4)  # PyTorch omits rank-one einsums


@pytest.mark.parametrize(
    ("function", "shapes", "expected"),
    [
        (torch.matmul, [(3, 4), (7, 4, 5)], {"product": 7 * 3 * 4 * 5}),
        (lambda a, b: torch.einsum("bij,bjk->bik", a, b), [(11, 13, 17), (1, 17, 19)], {"product": 11 * 13 * 17 * 19}),
        (F.scaled_dot_product_attention, [(2, 3, 4), (2, 5, 4), (2, 5, 6)], {"product": 2 * 3 * 5 * (4 + 6)}),
        (lambda x, w: F.conv2d(x, w, padding="same"), [(1, 2, 5, 5), (4, 2, 3, 3)], {"convolution": 25 * 4 * 2 * 9}),
        (lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"), [(1, 1, 3, 3)], {"resampling": 36 * 16}),
        (lambda x: F.avg_pool2d(x, 2), [(1, 3, 4, 4)], {"elementwise": 3 * 16}),
        (torch.linalg.eigh, [(3, 4, 4)], {"eigenvectors": 3 * 4.5 * 4**3}),
        (torch.linalg.qr, [(5, 3)], {"eigenvectors": 2 * 5 * 3**2}),
        (lambda x: x.tanh().sum(), [(3, 5)], {"elementwise": 30}),
        (lambda x: x[torch.arange(x.shape[0] - 1) * 1].mT, [(3, 5)], {}),
    ],
)
def test_count_matches_closed_form_for_each_operator(function, shapes, expected):
    assert count(FunctionModule(function), *shapes).macs_by_kind == expected


def test_count_includes_every_scan_state_update():
    cost = count(StripeVSSM(8, state=5), (2, 8, 3, 7))
    channel_steps = 2 * (3 * 7) * 4 * 16  # samples, pixels, directions, inner channels
    assert cost.macs_by_kind["scan"] == channel_steps * (9 * 5 + 1)
    assert cost.parameters - cost.paper_parameters == 4 * 16 * (5 + 1)


def test_count_requires_handler_for_unknown_operator():
    module = FunctionModule(torch.linalg.matrix_exp)
    with pytest.raises(UnavailableError, match="aten::linalg_matrix_exp"):
        count(module, (3, 3))
    assert count(module, (3, 3), handlers={"aten::linalg_matrix_exp": lambda *_: 99}).macs == 99


def test_count_ignores_execution_mode_and_has_no_side_effects():
    model = create_model("hsrmamba_x2", in_chans=5, width=16)
    shape = (1, 5, 7, 9)
    rng_state = torch.get_rng_state()
    expected = count(model, shape)
    with scan_backend("reference"), torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        assert count(model, shape) == expected
    assert count(torch.compile(model.double()), shape) == expected
    assert model.training
    assert model.first.weight.dtype is torch.float64
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_breakdown_counts_shared_parameters_once_and_macs_per_call():
    shared = nn.Linear(4, 4, bias=False)
    cost = count(nn.Sequential(nn.Sequential(shared, nn.ReLU(), shared), nn.Linear(4, 2)), (3, 4))
    rows = [(name, child.parameters, child.macs) for name, child in cost.breakdown(2)]
    assert rows == [("0", 16, 96), ("0.0", 16, 96), ("1", 10, 24)]
    assert [name for name, _ in cost.breakdown(1)] == ["0", "1"]
    assert (cost.parameters, cost.macs) == (26, 120)


@pytest.mark.parametrize("name", [*list_blocks(), "hsrmamba_x2", "hsrmamba_lite_x2", "dpir_x2", "essaformer_x2"])
def test_count_supports_blocks_and_any_band_models(name):
    resolved = resolve_module(name, in_chans=None, size=7)
    cost = count(resolved.module, *resolved.input_shapes)
    assert cost.macs > 0
    assert cost.parameters == sum(parameter.numel() for parameter in resolved.module.parameters())


def test_count_includes_every_window_of_large_input():
    model = create_model("hsrmamba_lite_x2", stages=1, depth=1)
    single_window_macs = count(model, (1, 12, model.window, model.window)).paper_macs
    double_width_macs = count(model, (1, 12, model.window, 2 * model.window)).paper_macs
    assert double_width_macs >= 2 * single_window_macs > 0


def test_count_includes_convolutions_of_non_haar_wavelets():
    pytest.importorskip("pywt")
    haar_model = create_model("hsrmamba_x2", in_chans=3, levels=1, wave="haar")
    db2_model = create_model("hsrmamba_x2", in_chans=3, levels=1, wave="db2")
    assert count(db2_model, (1, 3, 8, 8)).paper_macs > count(haar_model, (1, 3, 8, 8)).paper_macs


def test_count_rejects_invalid_shapes():
    with pytest.raises(ShapeError, match="StripeVSSM expects"):
        count(StripeVSSM(8), (1, 9, 4, 4))
    with pytest.raises(InputError, match=r"a shape for each input.*got Tensor"):
        count(StripeVSSM(8), torch.rand(1, 8, 4, 4))


def test_latency_is_median_after_warmup(monkeypatch):
    clock = SimpleNamespace(seconds=0)
    durations = iter([100, 100, 1, 9, 2])  # two warmup calls, then the minimum of three timed calls

    def advance_clock(x):
        assert not torch.is_grad_enabled()
        clock.seconds += next(durations)

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    assert latency(advance_clock, torch.zeros(1)) == 2
