"""One optimization step: forward pass, loss, backward pass, optimizer update and EMA update."""

from collections.abc import Callable
from typing import Any

import timm.optim
import torch
from lightning.fabric import Fabric
from timm.utils import ModelEmaV3
from torch import Tensor

from hsrblocks.errors import InputError, make_unknown_name_error
from hsrblocks.models.factory import load_trained_model
from hsrblocks.networks import Network
from hsrblocks.training.cuda_graph import GraphedStep
from hsrblocks.training.losses import LossInputs, compute_weighted_loss
from hsrblocks.training.muon import BatchedMuon
from hsrblocks.training.recipe import OptimizerOptions, Recipe
from hsrblocks.training.source import Batch

FUSED_OPTIMIZERS = ("adam", "adamw", "batched_muon")


class Trainer:
    """A model with its loss, optimizer and exponential moving average (EMA). A step adds no host synchronization."""

    def __init__(self, model: Network, recipe: Recipe, total_steps: int, data_range: float, fabric: Fabric) -> None:
        self.model = model.to(fabric.device)
        self.recipe = recipe
        self.total_steps = total_steps
        self.data_range = data_range
        self.parameters: list[Tensor] = list(model.parameters())
        self.ema_model = _create_ema_model(model, recipe.ema) if recipe.ema else None
        self.optimizer = _create_optimizer(model, recipe.optimizer, fabric.device)
        self.peak_lrs = [recipe.optimizer.lr * group.get("lr_scale", 1) for group in self.optimizer.param_groups]
        model.train()
        self.wrapped_model: Any = fabric.setup_module(model) if fabric.world_size > 1 else model
        self.teacher = None if recipe.teacher is None else _load_teacher(recipe.teacher, model).to(fabric.device)
        self.graphed_step = None
        if recipe.cuda_graph and fabric.device.type == "cuda" and fabric.world_size == 1:
            self.graphed_step = GraphedStep(self._run_capturable_step)
        # Only fused optimizers read the learning rate from a tensor, which a replay can update.
        self.is_optimizer_capturable = bool(self.optimizer.defaults.get("fused"))

    @property
    def eval_model(self) -> Network:
        """The model to validate and save: the EMA if the recipe has one, otherwise the trained model."""
        return self.model if self.ema_model is None else self.ema_model.module

    def train_step(self, step: int, load_batch: Callable[[], Batch]) -> Tensor:
        """Train on the batch that `load_batch` returns, and return its loss. `step` is zero-based."""
        lr_factor = self.recipe.schedule.get_lr_factor(step, self.total_steps)
        if self.graphed_step is None:
            loss = self._run_forward_backward(self._apply_teacher(load_batch()))
            self._update_weights(lr_factor)
        else:
            loss = self._replay_step(self.graphed_step, load_batch, lr_factor)
        if self.ema_model is not None:
            self.ema_model.update(self.model, step + 1)  # timm counts from 1
        return loss

    def has_finite_weights(self) -> bool:
        """Return whether every weight is finite. This synchronizes with the host."""
        return bool(torch.nn.utils.get_total_norm(self.parameters).isfinite())

    def state_dict(self) -> dict[str, Any]:
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        if self.ema_model is not None:
            state["average"] = self.ema_model.module.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.ema_model is not None:
            self.ema_model.module.load_state_dict(state["average"])

    @torch.no_grad()
    def _apply_teacher(self, batch: Batch) -> Batch:
        """Replace the target with the teacher's output, which has only predictable high frequencies."""
        return batch if self.teacher is None else batch._replace(target=predict_batch(self.teacher, batch))

    def _run_forward_backward(self, batch: Batch, *prepared: Tensor) -> Tensor:
        """Compute the gradients of `batch` and return its loss. `prepared` comes from `Network.prepare`."""
        self.optimizer.zero_grad()
        # Lightning's precision setting is not used, because it would also cast the input cube to bfloat16.
        with torch.autocast(batch.low_res.device.type, torch.bfloat16, enabled=self.recipe.precision == "bf16-mixed"):
            prediction = predict_batch(self.wrapped_model, batch, *prepared).float()
        images = [prediction, batch.target, batch.low_res]
        if self.data_range != 1:
            images = [image / self.data_range for image in images]
        loss = compute_weighted_loss(self.recipe.loss, LossInputs(*images))
        loss.backward()
        return loss.detach()

    def _update_weights(self, lr_factor: float | Tensor) -> None:
        """Clip and apply the gradients, at `lr_factor` times the peak learning rate."""
        if self.recipe.optimizer.clip:
            torch.nn.utils.clip_grad_norm_(self.parameters, self.recipe.optimizer.clip)
        for group, peak_lr in zip(self.optimizer.param_groups, self.peak_lrs, strict=True):
            group["lr"] = peak_lr * lr_factor
        self.optimizer.step()

    def _replay_step(self, graphed_step: GraphedStep, load_batch: Callable[[], Batch], lr_factor: float) -> Tensor:
        with graphed_step.overlap_with_replay():
            batch = self._apply_teacher(load_batch())
            inputs = [batch.low_res.new_full((), lr_factor), *batch, *self.model.prepare(batch.low_res)]
        loss, *gradients = graphed_step(*inputs)
        if not self.is_optimizer_capturable:
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                parameter.grad = gradient
            self._update_weights(lr_factor)
        assert loss is not None
        return loss.clone()

    def _run_capturable_step(
        self, lr_factor: Tensor, low_res: Tensor, target: Tensor, blur_code: Tensor, *prepared: Tensor
    ) -> list[Tensor | None]:
        """Return the loss, followed by the gradients if the optimizer must apply them outside of the graph."""
        loss = self._run_forward_backward(Batch(low_res, target, blur_code), *prepared)
        if not self.is_optimizer_capturable:
            return [loss, *(parameter.grad for parameter in self.parameters)]
        # The flag is set only during capture, so that the saved optimizer state resumes on any device.
        for group in self.optimizer.param_groups:
            group["capturable"] = torch.cuda.is_current_stream_capturing()
        self._update_weights(lr_factor)
        for group in self.optimizer.param_groups:
            group["capturable"] = False
        return [loss]


def predict_batch(model: Network, batch: Batch, *prepared: Tensor) -> Tensor:
    """Run `model` on `batch`, with the batch's blur code if the model is conditioned on one."""
    if model.is_blur_conditioned:
        return model(batch.low_res, *prepared, blur_code=batch.blur_code)
    return model(batch.low_res, *prepared)


def _create_ema_model(model: Network, decay: float) -> ModelEmaV3:
    """Create an EMA of the parameters, which copies the buffers.

    Its decay at the zero-based step t is min(decay, t / (t + 9)). The warmup discounts the initial weights quickly.
    """
    ema_model = ModelEmaV3(model, decay, use_warmup=True, warmup_gamma=9, warmup_power=1, exclude_buffers=True)
    return ema_model.requires_grad_(False)


def _load_teacher(reference: str, student: Network) -> Network:
    teacher = load_trained_model(reference)
    if teacher.scale != student.scale:
        raise InputError(f"teacher: expected the recipe's scale {student.scale}, but {reference} is x{teacher.scale}")
    return teacher


def _create_optimizer(model: Network, config: OptimizerOptions, device: torch.device) -> Any:
    name = config.name.lower()
    known_names = [*timm.optim.list_optimizers(), "batched_muon"]
    if name not in known_names:
        raise make_unknown_name_error("optimizer", name, map(str, known_names), "optimizer.name")
    options: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in config.options.items()
    }
    if name in FUSED_OPTIMIZERS and device.type in ("cpu", "cuda") and "foreach" not in options:
        options.setdefault("fused", True)
    try:
        if name == "batched_muon":
            groups = timm.optim.param_groups_weight_decay(
                model, config.weight_decay, no_weight_decay_list=model.no_weight_decay()
            )
            return BatchedMuon(groups, config.lr, **options)
        return timm.optim.create_optimizer_v2(model, name, config.lr, config.weight_decay, **options)
    except (TypeError, ValueError) as error:
        raise InputError(f"optimizer.options: {error}") from error
