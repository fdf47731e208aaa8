import pytest
import torch

from hsrblocks import create_model
from hsrblocks.data.degradation import Degradation
from hsrblocks.errors import InputError
from hsrblocks.networks.subspace.conditioning import encode_blur
from hsrblocks.training.recipe_files import read_recipe
from hsrblocks.training.source import Batch
from tests.training.support import TINY_RECIPE


def create_trainer(model, **overrides):
    fabric = pytest.importorskip("lightning.fabric").Fabric(accelerator="cpu")
    from hsrblocks.training.trainer import Trainer

    return Trainer(model, read_recipe("hsrmamba_lite_x4", overrides), total_steps=4, data_range=1.0, fabric=fabric)


def test_trainer_replaces_target_with_teacher_output():
    student = create_model("hsrmamba_lite_x4")
    teacher = create_model("hsrmamba_lite_x4", pretrained=True)
    low_res = torch.rand(1, 5, 6, 6)
    blur_code = encode_blur(Degradation(), 4)[None]
    expected = (student(low_res) - teacher(low_res, blur_code=blur_code)).abs().mean()
    trainer = create_trainer(student, teacher="hsrmamba_lite_x4", loss={"l1": 1})
    batch = Batch(low_res, torch.full((1, 5, 24, 24), torch.nan), blur_code)
    torch.testing.assert_close(trainer.train_step(0, lambda: batch), expected)


def test_trainer_rejects_teacher_of_other_scale():
    with pytest.raises(InputError, match="teacher: expected the recipe's scale 4, but hsrmamba_lite_x2 is x2"):
        create_trainer(create_model("hsrmamba_lite_x4"), teacher="hsrmamba_lite_x2")


def test_trainer_ema_copies_buffers_instead_of_averaging():
    model = create_model("hsrmamba_lite_x4", **TINY_RECIPE["model_options"])
    model.register_buffer("running_mean", torch.zeros(()))
    trainer = create_trainer(model, ema=0.99)
    for step in range(3):
        model.running_mean += 1
        trainer.train_step(step, lambda: Batch(torch.rand(1, 5, 4, 4), torch.rand(1, 5, 16, 16), torch.zeros(1, 4)))
    assert trainer.eval_model is not model
    assert trainer.eval_model.running_mean == 3


@pytest.mark.parametrize(("ema", "keys"), [(None, {"model", "optimizer"}), (0.99, {"model", "optimizer", "average"})])
def test_trainer_state_dict_keeps_stored_keys(ema, keys):
    model = create_model("hsrmamba_lite_x4", **TINY_RECIPE["model_options"])
    state = create_trainer(model, ema=ema).state_dict()
    assert state.keys() == keys
    assert all(state[key].keys() == model.state_dict().keys() for key in keys - {"optimizer"})
