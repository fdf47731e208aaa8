import json

import pytest
import safetensors.torch
import timm
import torch
from safetensors import safe_open

from hsrblocks import create_model, list_models, load_model, save_model
from hsrblocks.errors import InputError
from hsrblocks.models.zoo import get_zoo_models
from tests.support import compute_relative_error

PROVENANCE = {"note": 'größer "quoted"\n'}


@pytest.fixture
def model(tmp_path):
    """Return a model whose spec file no longer exists."""
    spec_path = tmp_path / "spec.yaml"
    spec_path.write_text("extends: hsrmamba_window\nwidth: 8\nlevels: 2\ndata_range: 1e3\n")
    model = create_model(spec_path, in_chans=5, scale=2).eval()
    spec_path.unlink()
    return model


@pytest.fixture
def checkpoint_path(model, tmp_path):
    save_model(model, tmp_path / "model.safetensors", provenance=PROVENANCE)
    return tmp_path / "model.safetensors"


def rewrite_checkpoint(path, state_dict=None, **header_overrides):
    with safe_open(path, "pt") as file:
        header = file.metadata() | header_overrides
    path.write_bytes(safetensors.torch.save(state_dict or safetensors.torch.load(path.read_bytes()), header))


def test_checkpoint_is_self_contained(model, checkpoint_path):
    low_res = torch.rand(1, 5, 6, 7) * 1000
    loaded = load_model(checkpoint_path.parent)
    assert torch.equal(loaded(low_res), model(low_res))
    assert loaded.spec == model.spec
    assert loaded.provenance == PROVENANCE
    with safe_open(checkpoint_path, "pt") as file:
        assert file.metadata()["format_version"] == "1"
        assert json.loads(file.metadata()["spec"])["low"]["mixer"]["stripe_length"] == 4


def test_half_precision_checkpoint_loads_as_float32(model, checkpoint_path):
    low_res = torch.rand(1, 5, 6, 7) * 1000
    save_model(model, checkpoint_path, half=True)
    loaded = load_model(checkpoint_path)
    assert {tensor.dtype for tensor in safetensors.torch.load_file(checkpoint_path).values()} == {torch.float16}
    assert {parameter.dtype for parameter in loaded.parameters()} == {torch.float32}
    assert compute_relative_error(loaded(low_res), model(low_res)) < 1e-3


def test_save_model_rejects_float16_overflow(model, tmp_path):
    torch.nn.init.constant_(model.first.bias, 1e6)
    with pytest.raises(InputError, match=r"first\.bias has values that are not finite in float16"):
        save_model(model, tmp_path, half=True)


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "damaged"),
        (lambda path: torch.save({"weights": torch.ones(1)}, path), "pickle files are not loaded"),
        (lambda path: safetensors.torch.save_file({"weights": torch.ones(1)}, path), "not an hsrblocks checkpoint"),
        (lambda path: rewrite_checkpoint(path, format_version="2"), "format 2, expected 1"),
        (lambda path: rewrite_checkpoint(path, spec="{"), "damaged"),
        (lambda path: rewrite_checkpoint(path, {"first.bias": torch.ones(8)}), "do not match the spec: Missing key"),
        (lambda path: rewrite_checkpoint(path, spec='{"type": "wavelet_unet", "width": 1000000}'), "far more"),
        (lambda path: rewrite_checkpoint(path, spec='{"type": "coarse_grid", "stages": 1000000}'), "far more"),
        (lambda path: path.unlink(), "no such checkpoint"),
    ],
)
def test_load_model_reports_cause_of_invalid_checkpoint(checkpoint_path, corrupt_file, message):
    corrupt_file(checkpoint_path)
    with pytest.raises(InputError, match=message):
        load_model(checkpoint_path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"scale": 4}, "for scale=2, got scale=4"), ({"width": 16}, "do not match the overridden spec: size mismatch")],
)
def test_load_model_rejects_overrides_incompatible_with_weights(checkpoint_path, overrides, message):
    with pytest.raises(InputError, match=message):
        load_model(checkpoint_path, **overrides)


@pytest.mark.parametrize("name", list_models(pretrained=True))
def test_bundled_checkpoint_is_small_and_matches_zoo_spec(name):
    model = create_model(name, pretrained=True)
    assert get_zoo_models()[name].checkpoint_path.stat().st_size < 6e6
    assert model.spec == create_model(name, subspace=model.spec["subspace"]).spec
    assert model.provenance["data"]["training"]


def test_save_model_treats_trailing_slash_as_directory(model, tmp_path):
    save_model(model, f"{tmp_path}/new/")
    assert (tmp_path / "new" / "model.safetensors").is_file()


def test_timm_loads_checkpoint_from_hub(model, checkpoint_path, monkeypatch):
    def get_local_path(repo_id, filename, **kwargs):
        return str(checkpoint_path.with_name(filename))

    checkpoint_path.with_name("config.json").write_text('{"architecture": "hsrmamba_x4", "pretrained_cfg": {}}')
    for module_name in ("timm.models._hub", "huggingface_hub"):
        monkeypatch.setattr(f"{module_name}.hf_hub_download", get_local_path)
    loaded = timm.create_model("hf-hub:someone/model", pretrained=True, in_chans=5)
    assert loaded.spec == model.spec
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    with pytest.raises(InputError, match="for 5 bands, got in_chans=6"):
        timm.create_model("hf-hub:someone/model", pretrained=True, in_chans=6)
