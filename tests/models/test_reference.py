import pickle
from pathlib import Path

import pytest

from hsrblocks import create_model, save_model
from hsrblocks.errors import UnknownNameError
from hsrblocks.models.factory import load_trained_model
from hsrblocks.models.reference import ReferenceKind, resolve_model_reference
from hsrblocks.paths import ZOO_DIRECTORY
from hsrblocks.training.initialization import find_spec_path

ALL_KINDS = ~ReferenceKind(0)


@pytest.fixture(autouse=True)
def _use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("reference", "expected_kind", "expected_path"),
    [
        ("hsrmamba_x4", ReferenceKind.ZOO_MODEL, ZOO_DIRECTORY / "hsrmamba.yaml"),
        (Path("dpir_x8"), ReferenceKind.ZOO_MODEL, ZOO_DIRECTORY / "dpir.yaml"),
        ("hsrmamba", ReferenceKind.ZOO_SPEC, ZOO_DIRECTORY / "hsrmamba.yaml"),
        ("spec.yaml", ReferenceKind.SPEC_FILE, "spec.yaml"),
        ("specs/spec.YML", ReferenceKind.SPEC_FILE, "specs/spec.YML"),
        ("~/spec.yaml", ReferenceKind.SPEC_FILE, Path.home() / "spec.yaml"),
        ("weights.safetensors", ReferenceKind.CHECKPOINT, "weights.safetensors"),
        (Path("runs/first"), ReferenceKind.CHECKPOINT, "runs/first"),
    ],
)
def test_resolve_model_reference_returns_kind_and_path(reference, expected_kind, expected_path):
    resolved = resolve_model_reference(reference, ALL_KINDS)
    assert resolved.kind is expected_kind
    assert resolved.path == Path(expected_path)
    assert (resolved.zoo_model is not None) == (expected_kind is ReferenceKind.ZOO_MODEL)


def test_bare_name_is_checkpoint_only_if_it_exists():
    with pytest.raises(UnknownNameError, match="unknown model 'run'"):
        resolve_model_reference("run", ALL_KINDS)
    Path("run").mkdir()
    assert resolve_model_reference("run", ALL_KINDS).kind is ReferenceKind.CHECKPOINT


def test_zoo_model_takes_precedence_over_directory_of_same_name():
    save_model(create_model("dpir_x2", in_chans=3, width=4), "hsrmamba_lite_x4/")
    assert load_trained_model("hsrmamba_lite_x4").scale == 4
    assert load_trained_model("./hsrmamba_lite_x4").scale == 2


def test_accepted_kinds_decide_between_zoo_spec_and_directory_of_same_name():
    save_model(create_model("dpir_x2", in_chans=3, width=4), "dpir/")
    assert load_trained_model("dpir").in_chans == 3
    assert find_spec_path("dpir") == ZOO_DIRECTORY / "dpir.yaml"


@pytest.mark.parametrize(
    ("reference", "accepted_kinds", "hint"),
    [
        ("hsrmamba", ReferenceKind.ZOO_MODEL | ReferenceKind.CHECKPOINT, "Did you mean 'hsrmamba_x"),
        ("hsrmamba_x4", ReferenceKind.ZOO_SPEC | ReferenceKind.SPEC_FILE, "Did you mean 'hsrmamba'"),
        ("weights.safetensors", ReferenceKind.ZOO_MODEL | ReferenceKind.SPEC_FILE, "Choose from: dpir_x2"),
        ("~no_such_user", ALL_KINDS, "Choose from: dpir, dpir_x2"),
    ],
)
def test_resolve_model_reference_rejects_kinds_not_accepted(reference, accepted_kinds, hint):
    with pytest.raises(UnknownNameError, match=f"unknown model '{reference}'. {hint}"):
        resolve_model_reference(reference, accepted_kinds)


def test_unknown_name_error_can_be_pickled_between_processes():
    with pytest.raises(UnknownNameError) as caught:
        resolve_model_reference("dpri", ALL_KINDS)
    restored = pickle.loads(pickle.dumps(caught.value))
    assert restored.name == "dpri"
    assert str(restored) == str(caught.value)
