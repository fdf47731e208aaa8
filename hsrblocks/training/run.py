"""`train`, which takes a recipe and data to a finished run directory."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from hsrblocks.data.duplicates import make_sketch
from hsrblocks.data.samples import EvaluationSample
from hsrblocks.data.scenes import find_cubes
from hsrblocks.errors import InputError, UnavailableError, import_optional
from hsrblocks.models import load_model
from hsrblocks.networks import Network, SpectralSubspace
from hsrblocks.ops.devices import resolve_device
from hsrblocks.training.initialization import create_initial_model
from hsrblocks.training.model_inputs import describe_model_inputs, load_input_models
from hsrblocks.training.recipe import Recipe
from hsrblocks.training.recipe_files import read_recipe
from hsrblocks.training.run_directory import (
    MODEL_INPUTS_KEY,
    LogRow,
    ProgressCallback,
    RunDirectory,
    RunScores,
    lock_directory,
    plot_training_curves,
)
from hsrblocks.training.scoring import SKETCH_KEY, evaluate_test_samples, select_test_samples
from hsrblocks.training.source import Setting, TrainingDataset

logger = logging.getLogger(__name__)


def train(
    recipe: Recipe | str | os.PathLike,
    data: Sequence[str | os.PathLike] | str | os.PathLike,
    out: str | os.PathLike,
    *,
    device: str | torch.device | None = None,
    devices: int = 1,
    nodes: int = 1,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
) -> dict[str, Any] | None:
    """Train or fine-tune a model, and evaluate it on the test split.

    An interrupted run in `out` is resumed. A finished one is not trained again, and its scores are returned. The
    state of PyTorch's global random number generators is restored on return.

    Args:
        recipe: A `Recipe`, or a name or path that `read_recipe` accepts.
        data: Paths of cubes, or of directories of cubes.
        out: Output directory for the checkpoint, the resolved recipe, the log and the scores.
        device: Training device. Defaults to the accelerator if there is one, otherwise the CPU.
        devices: Number of processes per node. With more than one, Lightning runs the calling script again for each.
        nodes: Number of nodes.
        overwrite: Delete the run in `out` and start a new one. Files that no run wrote are never replaced.
        progress: Called after each step with the number of completed steps, the total number and the log rows.

    Returns:
        The contents of `scores.json` on rank 0, and None on other ranks. The test metrics `psnr`, `ssim`, `sam` and
            `ergas`, and bicubic's under `baselines`, are present only if the data has a test region that neither
            `start` nor `teacher` was trained on.

    Raises:
        InputError: The recipe or the data is invalid, or `out` contains a different run, an active run, or an
            unrelated file with the name of an output.
        UnavailableError: `device` cannot be used, or the `train` extra is not installed.
        DivergedError: The loss or the weights became NaN or infinite.

    Examples:
        >>> import numpy as np
        >>> from hsrblocks import load_model
        >>> from hsrblocks.training.recipe_files import read_recipe
        >>> from hsrblocks.training.run import train
        >>> np.save("scene.npy", np.random.default_rng(0).random((64, 48, 6)))
        >>> recipe = read_recipe("hsrmamba_lite_x4", {"schedule": {"steps": 2}, "data": {"patch": 16}})
        >>> scores = train(recipe, "scene.npy", "runs/example", device="cpu")
        >>> scores["model"], scores["steps"], list(scores["baselines"])
        ('hsrmamba_lite_x4', 2, ['Bicubic'])
        >>> load_model("runs/example").in_chans
        6
    """
    if not isinstance(recipe, Recipe):
        recipe = read_recipe(recipe)
    if isinstance(data, str | os.PathLike):
        data = [data]
    paths = [Path(path).expanduser() for path in data]
    directory = RunDirectory(Path(out).expanduser())
    _check_not_band_directory(directory.path, paths)
    if overwrite:  # both checks fail before the slow step of reading the data
        directory.check_overwritable(recipe)
    else:
        directory.check_same_run(recipe, {})
    fabric = _launch_fabric(resolve_device(device), devices, nodes)
    # These import Lightning, which is optional.
    from hsrblocks.training.loop import TrainingLoop
    from hsrblocks.training.trainer import Trainer

    is_reused = fabric.broadcast(directory.is_finished() and not overwrite)
    needs_lock = fabric.is_global_zero and not is_reused  # a finished run may be read-only
    with ExitStack() as stack:
        # Initialization and dropout reseed the global generators, which belong to the caller.
        accelerators = [] if fabric.device.type == "cpu" else [fabric.device]
        stack.enter_context(torch.random.fork_rng(accelerators, device_type=fabric.device.type))
        # An existing directory is locked before the device is used. A new one is created only for a valid run.
        is_locked = needs_lock and directory.path.exists()
        if is_locked:
            stack.enter_context(lock_directory(directory.path))

        dataset = recipe.data.build(Setting(paths, recipe.scale, fabric.device, recipe.seed, fabric.world_size))
        model = create_initial_model(recipe, dataset)
        input_models = load_input_models(recipe)
        description = dataset.describe() | {
            "processes": fabric.world_size,
            MODEL_INPUTS_KEY: describe_model_inputs(recipe, input_models),
        }
        if is_reused:
            directory.check_same_run(recipe, description)
            return RunScores.read(directory.scores_path).to_dict() if fabric.is_global_zero else None

        test_samples, exclusions = select_test_samples(recipe, dataset, input_models)
        if isinstance(model, SpectralSubspace):
            model.set_default_blur(dataset.degradation)
        total_steps = recipe.schedule.get_total_steps(dataset.steps_per_epoch)
        trainer = Trainer(model, recipe, total_steps, dataset.data_range, fabric)
        if fabric.is_global_zero:
            if not is_locked:
                stack.enter_context(lock_directory(directory.path))
            directory.initialize_or_resume(recipe, description, overwrite)
            for exclusion in exclusions:
                logger.warning("%s, so that region is not scored", exclusion)
        # Another process may have finished the run before this one acquired the lock.
        if fabric.broadcast(fabric.is_global_zero and directory.is_finished()):
            return RunScores.read(directory.scores_path).to_dict() if fabric.is_global_zero else None

        provenance = _build_provenance(recipe, dataset, input_models)
        history = TrainingLoop(trainer, dataset, directory, fabric, provenance).run(progress)
        return _finish_run(recipe, directory, history, test_samples, fabric.device) if fabric.is_global_zero else None


def _check_not_band_directory(output_directory: Path, data_paths: Sequence[Path]) -> None:
    """Raise if `output_directory` is an input cube with one image per band, to which curve.png would add a band."""
    is_input = output_directory.is_dir() and output_directory in map(Path.resolve, data_paths)
    if is_input and find_cubes([output_directory]) == [output_directory]:
        raise InputError(f"out: {output_directory} is also an input cube; choose another output directory (CLI: --out)")


def _finish_run(
    recipe: Recipe,
    directory: RunDirectory,
    history: Sequence[LogRow],
    test_samples: Sequence[EvaluationSample],
    device: torch.device,
) -> dict[str, Any]:
    """Plot the curves, score the saved checkpoint, and replace the training state with scores.json."""
    model = load_model(directory.checkpoint_path).to(device)
    plot_training_curves(history, model.provenance["step"], directory.curve_path)
    scores = RunScores(
        model=_get_run_name(recipe),
        scale=recipe.scale,
        seed=recipe.seed,
        steps=history[-1].step,
        kept_step=model.provenance["step"],
        validation_gain=model.provenance["gain"],
        train_seconds=history[-1].seconds,
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        **evaluate_test_samples(model, test_samples, recipe.evaluation.convention),
    )
    scores.write(directory.scores_path)
    directory.state_path.unlink()
    return scores.to_dict()


def _get_run_name(recipe: Recipe) -> str:
    """Return a name such as `hsrmamba_x4`, or `hsrmamba_x4_adapted` for a fine-tuned checkpoint."""
    return f"{Path(recipe.model).stem}_x{recipe.scale}" if recipe.model else f"{Path(str(recipe.start)).stem}_adapted"


def _launch_fabric(device: torch.device, device_count: int, node_count: int) -> Any:
    import_optional("matplotlib", "train")  # only needed after training, so check for it now
    lightning = import_optional("lightning.fabric", "train")
    if device.type not in ("cpu", "cuda", "mps"):
        raise InputError(f"device: expected cpu, cuda or mps for training, got {device.type} (CLI: --device)")
    if device.type != "cpu" and device_count > (available_count := torch.get_device_module(device).device_count()):
        raise InputError(
            f"devices: expected at most {available_count}, the number of {device.type} devices on this machine, "
            f"got {device_count} (CLI: --devices)"
        )
    is_distributed = device_count * node_count > 1
    try:
        fabric = lightning.Fabric(
            accelerator=device.type,
            devices=[device.index or 0] if device.type == "cuda" and device_count == 1 else device_count,
            num_nodes=node_count,
            strategy="ddp" if is_distributed else "auto",
            # A single process ignores the variables of SLURM, LSF and MPI, which describe the enclosing job.
            plugins=None if is_distributed else lightning.plugins.environments.LightningEnvironment(),
        )
        fabric.launch()
    except (RuntimeError, ValueError) as error:
        raise UnavailableError(f"cannot launch devices={device_count} on nodes={node_count}: {error}") from error
    if device.type == "cuda":
        torch.cuda.set_device(fabric.device)
    return fabric


def _build_provenance(recipe: Recipe, dataset: TrainingDataset, input_models: Mapping[str, Network]) -> dict[str, Any]:
    """Return the checkpoint's provenance, with the recipe's paths reduced to file names."""
    filenames = {key: Path(path).name for key in ("model", "start", "teacher") if (path := getattr(recipe, key))}
    data_description = dataset.describe()
    provenance = {
        "recipe": recipe.model_dump(mode="json") | filenames,
        "data": data_description,
        "torch": str(torch.__version__),
    }
    if "degradation" in data_description:
        provenance["degradation"] = data_description["degradation"]
    if used_crops := [*dataset.get_crops("training"), *dataset.get_crops("validation")]:
        provenance[SKETCH_KEY] = make_sketch([crop.values for crop in used_crops])
    return provenance | {key: model.provenance for key, model in input_models.items()}
