"""The training loop: logging, validation, checkpointing and resuming."""

import functools
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric import Fabric

from hsrblocks import metrics
from hsrblocks.errors import HsrblocksError, InputError
from hsrblocks.models import save_model
from hsrblocks.networks import Network
from hsrblocks.ops.bicubic import upsample_bicubic
from hsrblocks.training.run_directory import LogRow, ProgressCallback, RunDirectory, load_state, save_state
from hsrblocks.training.source import Batch, TrainingDataset, derive_seed
from hsrblocks.training.trainer import Trainer, predict_batch

STATE_SAVE_INTERVAL_SECONDS = 30
DEFAULT_VALIDATION_COUNT = 20  # per run, if the recipe does not set `evaluation.every`


class DivergedError(HsrblocksError):
    """The loss, the weights or the validation output are no longer finite."""


class TrainingLoop:
    """Runs `trainer` to its last step, resuming from the state in `directory`. Only rank 0 writes files."""

    def __init__(
        self,
        trainer: Trainer,
        dataset: TrainingDataset,
        directory: RunDirectory,
        fabric: Fabric,
        provenance: dict[str, Any],
    ) -> None:
        self.trainer = trainer
        self.dataset = dataset
        self.directory = directory
        self.fabric = fabric
        self.provenance = provenance
        self.recipe = trainer.recipe
        self.total_steps = trainer.total_steps
        default_interval = max(self.total_steps // DEFAULT_VALIDATION_COUNT, self.recipe.log_every)
        self.validation_interval = self.recipe.evaluation.every or default_interval
        self.validation_batches = dataset.get_validation_batches() if fabric.is_global_zero else []
        self.history: list[LogRow] = []
        self.last_save_time = time.monotonic()

    def run(self, progress: ProgressCallback | None = None) -> list[LogRow]:
        """Train, and return the log, including the rows written before resuming."""
        if self.directory.state_path.exists():
            state = load_state(self.directory.state_path)
            try:
                self.trainer.load_state_dict(state["learner"])
            except RuntimeError as error:  # a run without `model_inputs` or a checkpoint has no spec to compare
                detail = " ".join(str(error).split())
                raise InputError(
                    f"{self.directory.state_path}: cannot be loaded into the model of the current spec: {detail:.200}"
                ) from error
            self.history = [LogRow(*row) for row in state["history"]]
        elif self.recipe.start is not None:
            # The initial checkpoint is a candidate too, so fine-tuning never lowers the validation score.
            self._log_step(LogRow(step=0, seconds=0.0), validate=True)
        self.fabric.barrier()

        completed_steps = self.history[-1].step if self.history else 0
        elapsed_seconds = self.history[-1].seconds if self.history else 0.0
        losses = []
        start_time = time.perf_counter()
        for step_index in range(completed_steps, self.total_steps):
            step = step_index + 1
            self._seed_dropout(step)
            with _enable_tf32_matmul(self.fabric.device):
                load_batch = functools.partial(self.dataset.batch, step_index, self.fabric.global_rank)
                losses.append(self.trainer.train_step(step_index, load_batch))
            validate = step % self.validation_interval == 0 or step == self.total_steps
            if validate or step % self.recipe.log_every == 0:
                loss = float(self.fabric.all_reduce(torch.stack(losses).mean()))  # type: ignore[arg-type]
                self._check_divergence(loss, step)
                elapsed_seconds += time.perf_counter() - start_time
                lr = self.recipe.optimizer.lr * self.recipe.schedule.get_lr_factor(step_index, self.total_steps)
                self._log_step(LogRow(step, round(elapsed_seconds, 3), lr, loss), validate)
                losses = []
                start_time = time.perf_counter()
            if progress and self.fabric.is_global_zero:
                progress(step, self.total_steps, self.history)
        return self.history

    def _seed_dropout(self, step: int) -> None:
        """Reseed the device's global generator, so that a resumed run draws the same dropout masks."""
        device = self.fabric.device
        generator = torch.default_generator if device.type == "cpu" else torch.get_device_module(device)
        # The trailing key separates this seed from the batch's.
        generator.manual_seed(derive_seed(self.recipe.seed, step, self.fabric.global_rank, 0))

    def _check_divergence(self, loss: float, step: int) -> None:
        if math.isfinite(loss) and self.trainer.has_finite_weights():
            return
        path = self.directory.checkpoint_path
        status = f"the last finite checkpoint is {path}" if path.exists() else "no checkpoint was saved"
        raise DivergedError(
            f"the loss or the weights became NaN or infinite by step {step}; {status}. "
            "Lower optimizer.lr, or set optimizer.clip"
        )

    def _log_step(self, row: LogRow, validate: bool) -> None:
        """Append `row` to the log. Validate first if asked to, and save the training state when it is due."""
        if validate and self.fabric.is_global_zero:
            row = row._replace(gain=self._validate_and_checkpoint(row.step))
        self.history.append(row)
        if self.fabric.is_global_zero:
            self.directory.write_log(self.history)
            if validate or time.monotonic() - self.last_save_time > STATE_SAVE_INTERVAL_SECONDS:
                save_state({"learner": self.trainer.state_dict(), "history": self.history}, self.directory.state_path)
                self.last_save_time = time.monotonic()

    def _validate_and_checkpoint(self, step: int) -> float:
        """Return the validation PSNR gain, and save the checkpoint if `evaluation.keep` selects it."""
        model = self.trainer.eval_model
        psnr_gain = compute_validation_gain(model, self.validation_batches)
        if math.isnan(psnr_gain):
            raise DivergedError(f"the model's output on the validation data is not finite at step {step}")
        best_gain = max((row.gain for row in self.history if row.gain is not None), default=-math.inf)
        if psnr_gain > best_gain or self.recipe.evaluation.keep == "last":
            provenance = self.provenance | {"step": step, "gain": psnr_gain}
            if step == 0:
                provenance["degradation"] = self._describe_initial_degradation()
            save_model(model, self.directory.checkpoint_path, provenance=provenance)
        return psnr_gain

    def _describe_initial_degradation(self) -> dict[str, Any] | None:
        """Return the degradation that the initial weights expect.

        They were not trained on this run's sampling phase, so inference must not correct it. A blur-conditioned model
        is already given this run's PSF.
        """
        initial_degradation = self.provenance["start"].get("degradation")
        if not self.trainer.model.is_blur_conditioned or "degradation" not in self.provenance:
            return initial_degradation
        return self.provenance["degradation"] | {"phase": (initial_degradation or {}).get("phase", "centre")}


@torch.no_grad()
def compute_validation_gain(model: Network, batches: Sequence[Batch]) -> float:
    """Return the PSNR gain over bicubic in dB, averaged over the non-constant bands and then over the samples."""
    was_training = model.training
    model.eval()
    sample_gains = []
    for batch in batches:
        low_res, target, _ = batch
        baseline_psnr = metrics.band_psnr(upsample_bicubic(low_res, model.scale), target)
        valid = target.isfinite()
        band_max = target.where(valid, -torch.inf).amax((2, 3))
        band_min = target.where(valid, torch.inf).amin((2, 3))
        is_scored = (band_max > band_min).to(baseline_psnr.device) & baseline_psnr.isfinite()
        band_gains = (metrics.band_psnr(predict_batch(model, batch), target) - baseline_psnr).where(is_scored, 0)
        sample_gains += (band_gains.sum(1) / is_scored.sum(1))[is_scored.any(1)].tolist()
    model.train(was_training)
    if not sample_gains:
        raise InputError("cannot select a checkpoint: every band of the validation data is constant or nodata")
    return sum(sample_gains) / len(sample_gains)


@contextmanager
def _enable_tf32_matmul(device: torch.device) -> Iterator[None]:
    """Use TF32 for matrix products on CUDA, as convolutions do by default."""
    previous_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else previous_precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous_precision)
