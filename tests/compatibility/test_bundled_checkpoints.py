"""The bundled checkpoints keep their outputs and their `state_dict` keys.

After replacing a checkpoint in the zoo, `python -m tests.compatibility.test_bundled_checkpoints` records it again.
"""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from hsrblocks import create_model, list_models
from tests.compatibility.inputs import compute_golden_residual
from tests.support import compute_relative_error

OUTPUTS_PATH = Path(__file__).with_name("golden_outputs.safetensors")
KEYS_PATH = Path(__file__).with_name("state_dict_keys.json")
MODEL_NAMES = list_models(pretrained=True)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_bundled_checkpoint_matches_golden_output(name):
    residual = compute_golden_residual(create_model(name, pretrained=True))
    assert compute_relative_error(residual, load_file(OUTPUTS_PATH)[name]) < 1e-3


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_bundled_checkpoint_keeps_state_dict_keys(name):
    assert list(create_model(name, pretrained=True).state_dict()) == json.loads(KEYS_PATH.read_text())[name].split()


if __name__ == "__main__":
    models = {name: create_model(name, pretrained=True) for name in MODEL_NAMES}
    save_file({name: compute_golden_residual(model) for name, model in models.items()}, OUTPUTS_PATH)
    KEYS_PATH.write_text(json.dumps({name: " ".join(m.state_dict()) for name, m in models.items()}, indent=1) + "\n")
