import json
import math

import pytest
import torch
from safetensors.torch import save_file

from hsrblocks.errors import InputError
from hsrblocks.training.run_directory import RunScores, load_state, save_state


def test_state_round_trip_preserves_keys_values_and_strides(tmp_path):
    path = tmp_path / "state.safetensors"
    moment = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    save_state({0: {"moment": moment, "step": torch.tensor(3.0)}, "items": [{"betas": (0.9, None)}]}, path)
    state = load_state(path)
    assert torch.equal(state[0]["moment"], moment)
    assert state[0]["moment"].stride() == moment.stride()
    assert state[0]["step"] == 3
    assert state["items"] == [{"betas": [0.9, None]}]


def test_load_state_rejects_other_version_and_corrupt_file(tmp_path):
    path = tmp_path / "state.safetensors"
    save_file({}, path, {"format_version": "2"})
    with pytest.raises(InputError, match="format_version '1', got '2'"):
        load_state(path)
    path.write_bytes(b"truncated")
    with pytest.raises(InputError, match=r"corrupt training state.*overwrite=True"):
        load_state(path)


def test_run_scores_round_trip_adds_and_drops_no_keys(tmp_path):
    values = {"model": "sspsr_x4", "scale": 4, "seed": 0, "psnr": math.inf, "note": "an unknown key"}
    (tmp_path / "in.json").write_text(json.dumps(values))
    RunScores.read(tmp_path / "in.json").write(tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text()) == values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"model": "sspsr_x4", "scale": 4, "seed": "first"}', r"scores\.json: seed: .*'first'"),
        ('{"model": "sspsr_x4", "seed": 0}', r"scores\.json: scale: Field required"),
        ("{", r"scores\.json: not valid JSON"),
    ],
)
def test_run_scores_read_names_file_and_key_in_errors(tmp_path, text, message):
    (tmp_path / "scores.json").write_text(text)
    with pytest.raises(InputError, match=message):
        RunScores.read(tmp_path / "scores.json")
