import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from hsrblocks import create_model
from hsrblocks.networks import Network
from hsrblocks.networks.base import ResidualNetwork

DATA_RANGE = 1000.0


class TanhResidual(ResidualNetwork):
    def __init__(self):
        super().__init__(3, 1)
        self.last = nn.Conv2d(3, 3, 1)

    def detail(self, x):
        return self.last(x).tanh()


class OverriddenMethods(TanhResidual):
    def forward(self, x):
        return super().forward(x).sin() + self.detail(x)

    def detail(self, x):
        return super().detail(x).square()


class CheckpointedDetail(TanhResidual):
    def forward(self, x):
        return checkpoint(lambda value: self.detail(value), x, use_reentrant=False)


class PreparedStatistics(Network):
    def __init__(self):
        super().__init__(3, 1)

    def prepare(self, x):
        return (x.mean().tanh(),)

    def forward(self, x, *prepared):
        (statistic,) = prepared or self.prepare(x)
        return x.sin() + statistic


class ForwardMixin:
    def forward(self, x):
        return x.cos()


class InheritedFromMixin(ForwardMixin, Network):
    def __init__(self):
        super().__init__(3, 1)


NETWORK_CLASSES = [TanhResidual, OverriddenMethods, CheckpointedDetail, PreparedStatistics, InheritedFromMixin]


def create_scaled_pair(network_class):
    """Return a network in units of `DATA_RANGE`, and an unscaled one with the same weights."""
    unscaled = network_class()
    model = copy.deepcopy(unscaled)
    model.work_in_units_of(DATA_RANGE)
    return model, unscaled


@pytest.mark.parametrize("network_class", NETWORK_CLASSES)
def test_network_applies_data_range_exactly_once(network_class):
    model, unscaled = create_scaled_pair(network_class)
    normalized = torch.rand(1, 3, 4, 4, requires_grad=True)
    x = normalized * DATA_RANGE
    expected = unscaled(normalized)
    (expected_gradient,) = torch.autograd.grad(expected.sum(), normalized)
    for output in (model(x), model(x=x), model.forward(x), model(x, *model.prepare(x))):
        torch.testing.assert_close(output / DATA_RANGE, expected)
        torch.testing.assert_close(torch.autograd.grad(output.sum(), x)[0], expected_gradient)
    torch.testing.assert_close(model.detail(x) / DATA_RANGE, unscaled.detail(normalized))


def test_forward_and_detail_agree_with_call_for_spec_data_range():
    model = create_model("hsrmamba_lite_x4", in_chans=4, width=8, stages=1, depth=1, data_range=DATA_RANGE)
    x = torch.rand(1, 4, 5, 5) * DATA_RANGE
    assert torch.equal(model.forward(x), model(x))
    bicubic = F.interpolate(x, scale_factor=4, mode="bicubic")
    torch.testing.assert_close(model.detail(x) + bicubic, model(x), rtol=0, atol=1e-5 * DATA_RANGE)


@pytest.mark.parametrize("data_range", [1.0, 10.0])
def test_work_in_units_of_replaces_previous_data_range(data_range):
    model, unscaled = create_scaled_pair(TanhResidual)
    model.work_in_units_of(data_range)
    x = torch.rand(1, 3, 4, 4)
    torch.testing.assert_close(model(x), unscaled(x / data_range) * data_range)


@pytest.mark.parametrize("copy_model", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_network_copy_keeps_data_range_and_uses_own_weights(copy_model):
    model, unscaled = create_scaled_pair(TanhResidual)
    model_copy = copy_model(model)
    nn.init.zeros_(model.last.weight)
    x = torch.rand(1, 3, 4, 4)
    torch.testing.assert_close(model_copy(x * DATA_RANGE) / DATA_RANGE, unscaled(x))
    assert model_copy.state_dict().keys() == unscaled.state_dict().keys()


def test_network_with_data_range_is_freed_without_garbage_collection():
    model, _ = create_scaled_pair(TanhResidual)
    layer = weakref.ref(model.last)
    gc.disable()
    try:
        del model
        assert layer() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("network_class", [OverriddenMethods, CheckpointedDetail])
def test_network_with_data_range_compiles_and_exports(network_class):
    model, _ = create_scaled_pair(network_class)
    x = torch.rand(1, 3, 4, 4) * DATA_RANGE
    expected = model(x) / DATA_RANGE
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(x) / DATA_RANGE, expected)
    if network_class is OverriddenMethods:
        for strict in (False, True):
            program = torch.export.export(model, (x,), strict=strict)
            torch.testing.assert_close(program.module()(x) / DATA_RANGE, expected)
            assert program.state_dict.keys() == model.state_dict().keys()
