"""Models, `super_resolve` and training on a CUDA device, against the CPU."""

import csv

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from hsrblocks import Cube, create_model, list_models, super_resolve
from hsrblocks.training.recipe_files import read_recipe
from hsrblocks.training.run import train
from tests.compatibility.inputs import make_cube
from tests.support import compute_relative_error

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

# On the residual over bicubic. cuDNN runs float32 convolutions in TF32, which has the mantissa of float16.
TOLERANCES = {torch.float32: 0.01, torch.float16: 0.02, torch.bfloat16: 0.1}


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", list_models(pretrained=True))
@torch.no_grad()
def test_pretrained_model_matches_cpu(name, dtype):
    model = create_model(name, pretrained=True)
    low_res = torch.from_numpy(make_cube(0, 41, 19, 60)).permute(2, 0, 1)[None]
    baseline = F.interpolate(low_res, scale_factor=model.scale, mode="bicubic")
    expected = model(low_res) - baseline
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        prediction = model.cuda()(low_res.cuda())
    assert prediction.dtype == torch.float32
    assert compute_relative_error(prediction.cpu() - baseline, expected) < TOLERANCES[dtype]


@pytest.mark.parametrize("autocast_dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("dtype", ["uint16", "int32", "float32"])
def test_super_resolve_matches_cpu(dtype, autocast_dtype):
    data = make_cube(1, 70, 64, 12).astype(dtype)
    data[20:26, 30:33] = 0
    cube = Cube(data, nodata=0)
    expected = super_resolve(cube, device="cpu", tile=26).data.astype(float)
    with torch.autocast("cuda", autocast_dtype, enabled=autocast_dtype != torch.float32):
        actual = super_resolve(cube, device="cuda", tile=26).data
    assert actual.dtype == dtype
    np.testing.assert_array_equal(actual == 0, expected == 0)
    residual_norm = np.linalg.norm(expected - data.repeat(4, 0).repeat(4, 1))
    assert np.linalg.norm(actual - expected) < TOLERANCES[autocast_dtype] * residual_norm


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"optimizer": {"name": "sgd", "lr": 0.1}},
        {"precision": "bf16-mixed", "optimizer": {"name": "batched_muon"}},
        {"any_bands": True, "model_options": {"subspace": {"blur_conditioning": True}}},
    ],
    ids=["adamw", "sgd", "muon_bf16", "blur_conditioned"],
)
def test_training_with_cuda_graph_matches_eager(overrides, tmp_path):
    np.save(tmp_path / "cube.npy", make_cube(2, 120, 80, 16))
    losses = {}
    for cuda_graph in (False, True):
        options = {"cuda_graph": cuda_graph, "data": {"patch": 32}, "schedule": {"steps": 50}, "log_every": 10}
        directory = tmp_path / str(cuda_graph)
        train(read_recipe("hsrmamba_x4", options, overrides), tmp_path / "cube.npy", directory, device="cuda")
        with (directory / "log.csv").open(newline="") as file:
            losses[cuda_graph] = [float(row["loss"]) for row in csv.DictReader(file)]
    assert losses[False][-1] < losses[False][0]
    assert losses[True] == pytest.approx(losses[False], rel=0.02)
