import subprocess
import sys

import pytest
import timm
import torch

from hsrblocks import HFSE, create_model, list_models
from hsrblocks.errors import InputError, ShapeError
from hsrblocks.models import zoo


@pytest.mark.parametrize("name", list_models())
def test_zoo_model_upscales_small_inputs_by_its_scale(name):
    model = create_model(name, in_chans=9).eval()
    scale = int(name[-1])
    for height, width in [(1, 1), (3, 5)]:
        with torch.no_grad():
            output = model(torch.rand(1, 9, height, width))
        assert output.shape == (1, 9, scale * height, scale * width)
        assert output.isfinite().all()


def test_zoo_contains_paper_ablations_at_every_scale():
    variants = ["", "_no_lfse", "_no_hfse", "_no_hlfd", "_no_blocks", "_window", "_global"]
    assert {f"hsrmamba{variant}_x{scale}" for variant in variants for scale in (2, 4, 8)} <= set(list_models())
    orders = {module.order for module in create_model("hsrmamba_window_x2").modules() if hasattr(module, "order")}
    assert orders == {"window"}
    assert any(isinstance(module, HFSE) for module in create_model("hsrmamba_x8").modules())
    assert not any(isinstance(module, HFSE) for module in create_model("hsrmamba_no_hfse_x8").modules())


def test_zoo_discovers_new_spec_file(tmp_path, monkeypatch):
    (tmp_path / "slim.yaml").write_text("extends: hsrmamba\nwidth: 8\n")
    monkeypatch.setattr(zoo, "ZOO_DIRECTORY", tmp_path)
    assert list_models() == ["slim_x2", "slim_x4", "slim_x8"]
    assert create_model("slim_x8", in_chans=3).first.out_channels == 8


@pytest.mark.parametrize(
    "options", [{}, {"in_chans": 7}, {"pretrained": True}, {"pretrained": True, "in_chans": 7}], ids=str
)
def test_timm_create_model_matches_create_model(options):
    torch.manual_seed(0)
    actual = timm.create_model("hsrmamba_x4", **options)
    torch.manual_seed(0)
    expected = create_model("hsrmamba_x4", **options)
    assert actual.spec == expected.spec
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert set(timm.list_models("hsrmamba*", pretrained=True)) == set(list_models("hsrmamba*", pretrained=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_classes": 10}, "num_classes must be 0, got 10"),
        ({"pretrained_cfg": "in1k"}, "no pretrained tags, got 'in1k'"),
        ({"pretrained": True, "pretrained_cfg_overlay": {"state_dict": {"bias": 0}}}, "not from `url` or `state_dict`"),
    ],
)
def test_timm_create_model_rejects_unsupported_arguments(options, message):
    with pytest.raises(InputError, match=message):
        timm.create_model("hsrmamba_x4", **options)


def test_overrides_merge_into_slot_options():
    model = create_model("hsrmamba_x4", in_chans=3, high={"mixer": {"stripe_length": 2}})
    assert (model.high[0].hidden, model.high[0].mixer.stripe_length, model.low[0].mixer.stripe_length) == (16, 2, 4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_spec_loads_with_bom_and_crlf(tmp_path, encoding):
    (tmp_path / "spec.yaml").write_bytes("# größer\r\nextends: hsrmamba\r\nlow: {type: HFSE}\r\n".encode(encoding))
    model = create_model(tmp_path / "spec.yaml", in_chans=3, scale=3)
    assert isinstance(model.low[0], HFSE)
    assert model.scale == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: hsrmamba\nwidht: 8", r"spec.yaml: unknown key 'widht'. Did you mean 'width'"),
        ("extends: hsrmamba\nlow: {type: lfes}", r"spec.yaml: low: unknown block 'lfes'. Did you mean 'lfse'"),
        ("extends: hsrmamba\nlow: {mixer: {ordre: window}}", r"low.mixer: unknown key 'ordre'. Did you mean 'order'"),
        ("extends: hsrmanba", r"extends: unknown parent 'hsrmanba'. Did you mean 'hsrmamba'"),
        ("extend: hsrmamba", r"unknown key 'extend'. Did you mean 'extends'"),
        ("tpye: dpir", r"unknown key 'tpye'. Did you mean 'type'"),
        ("width: 8", r"a spec requires `extends: <spec>` or `type: <network>`"),
        ("- width", r"expected a mapping of 'key: value' lines, got list"),
        ("extends: hsrmamba\nlow: {type: dwt}", r"low: a slot requires a block that"),
        ("extends: hsrmamba\nwidth: -1", r"width: .*greater than 0"),
        ("extends: hsrmamba\nwidth: yes", r"width: expected int, got the boolean True"),
        ("extends: hsrmamba\nwidth: 8\nwidth: 9", r"line 3: duplicate key 'width'"),
        ("extends: spec.yaml", r"extends itself"),
        ("low: {type: lfse", r"line 1: not valid YAML"),
        ("a: &a [*a]", r"nesting depth exceeds the limit of 32"),
        ("a: " + "[" * 2000 + "]" * 2000, r"nesting depth exceeds the limit of 32"),
        ("a0: &a0 [0]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(20)), r"aliases"),
        ("a: !!python/name:os.getcwd", r"not valid YAML"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_spec_error_names_location_and_cause(tmp_path, text, message):
    (tmp_path / "spec.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        create_model(tmp_path / "spec.yaml")


def test_create_model_rejects_invalid_arguments():
    with pytest.raises(InputError, match="pretrained=True requires a zoo name, got a spec"):
        create_model("spec.yaml", pretrained=True)
    with pytest.raises(InputError, match="Did you mean 'hsrmamba_x4'"):
        create_model("hsrmanba_x4")
    with pytest.raises(InputError, match="no pretrained weights"):
        create_model("hsrmamba_window_x4", pretrained=True)
    with pytest.raises(InputError, match="x4 model, got scale=2"):
        create_model("hsrmamba_x4", scale=2)


def test_fixed_band_model_rejects_other_band_count():
    with pytest.raises(ShapeError, match=r"\(B, 5, H, W\), got \(1, 6, 2, 2\)"):
        create_model("hsrmamba_x4", in_chans=5)(torch.ones(1, 6, 2, 2))


@pytest.mark.parametrize("imports", ["timm, hsrblocks", "hsrblocks, timm.models"])
def test_timm_registration_is_independent_of_import_order(imports):
    code = f"import {imports}; assert timm.create_model('hsrmamba_lite_x2').scale == 2"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_cli_import_does_not_load_slow_dependencies():
    slow_modules = {"numba", "lightning", "rasterio", "matplotlib", "h5py", "fvcore", "timm", "torch._dynamo"}
    code = f"import sys, hsrblocks.cli; print(sorted({slow_modules} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_spec_accepts_empty_description(tmp_path):
    (tmp_path / "spec.yaml").write_text("description:\nextends: hsrmamba_lite\n")
    assert create_model(str(tmp_path / "spec.yaml")).spec["description"] == ""
