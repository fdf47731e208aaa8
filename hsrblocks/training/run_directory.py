"""The files of a training run: recipe, data description, log, checkpoint, training state, curves and scores.

Every file is written atomically, so an interrupted run can always be resumed.
"""

import csv
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import safetensors.torch
import yaml
from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hsrblocks.config.validation import make_validation_error
from hsrblocks.errors import InputError
from hsrblocks.evaluation.scores import Scores
from hsrblocks.metrics import Convention
from hsrblocks.models.checkpoint import CHECKPOINT_FILENAME, load_model
from hsrblocks.paths import write_atomically
from hsrblocks.training.model_inputs import find_checkpoint_paths, normalize_spec
from hsrblocks.training.recipe import Recipe
from hsrblocks.training.recipe_files import read_recipe

STATE_FORMAT_VERSION = "1"
SCORES_FILENAME = "scores.json"
LOCK_FILENAME = ".hsrblocks.lock"
MODEL_INPUTS_KEY = "model_inputs"  # in data.json
_OTHER_DIRECTORY_HINT = "choose another output directory (CLI: --out)"
_OVERWRITE_HINT = "pass overwrite=True (CLI: train --overwrite)"


class LogRow(NamedTuple):
    """One row of log.csv, whose columns are the field names. `gain` is the validation PSNR over bicubic, in dB."""

    step: int
    seconds: float
    lr: float | None = None
    loss: float | None = None
    gain: float | None = None


ProgressCallback = Callable[[int, int, Sequence[LogRow]], None]  # completed steps, total steps, log rows


class RunScores(BaseModel):
    """The contents of scores.json, whose keys are the field names.

    Most fields are optional, because a run may have no test split and `hsrblocks tables` also reads hand-written
    files. A reader subclasses this model to require the fields that it needs.
    """

    model_config = ConfigDict(extra="allow", ser_json_inf_nan="constants", defer_build=True)

    model: str
    scale: int
    seed: int
    steps: int | None = None
    kept_step: int | None = None  # of the saved checkpoint
    validation_gain: float | None = None  # PSNR over bicubic at `kept_step`, in dB
    train_seconds: float | None = None
    device: str | None = None
    parameters: int | None = None
    # Results on the test split.
    scene: str | None = None
    convention: Convention = "standard"
    psnr: float | None = None
    ssim: float | None = None
    sam: float | None = None
    ergas: float | None = None
    baselines: dict[str, Scores] | None = None
    # The number of runs that shared the device. Only a study sets it.
    jobs: int = 1

    @classmethod
    def from_json_value(cls, values: Any, path: Path) -> Self:
        """Validate parsed JSON, raising an `InputError` that names `path` and the key if it is invalid."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise make_validation_error(error, path) from None

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.from_json_value(read_json(path), path)

    def write(self, path: Path) -> None:
        _write_json(self.to_dict(), path)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that were set, without the defaults of the others."""
        return self.model_dump(exclude_unset=True)


class RunDirectory:
    """The paths of one run's files, and the checks that keep two runs from sharing a directory."""

    def __init__(self, path: Path) -> None:
        path = path.resolve()  # `missing/../run` would appear empty until `missing` is created
        self.path = path
        self.recipe_path = path / "recipe.yaml"
        self.data_description_path = path / "data.json"
        self.log_path = path / "log.csv"
        self.checkpoint_path = path / CHECKPOINT_FILENAME
        self.state_path = path / "state.safetensors"
        self.curve_path = path / "curve.png"
        self.scores_path = path / SCORES_FILENAME

    def is_finished(self) -> bool:
        """Return whether scores.json exists, which a run writes last."""
        return self.scores_path.exists()

    def check_same_run(self, recipe: Recipe, description: Mapping[str, Any]) -> None:
        """Raise if the directory has outputs of another recipe, spec, initial checkpoint, teacher or dataset.

        Only the keys that `description` has are compared with data.json.
        """
        self._check_ownership()
        if not self._has_run_outputs():
            return
        if not self.recipe_path.is_file():
            raise InputError(
                f"{self.path} already contains a checkpoint or scores; {_OTHER_DIRECTORY_HINT}, or {_OVERWRITE_HINT}"
            )
        stored_recipe = read_recipe(self.recipe_path).model_dump(exclude={"description"})
        self._check_unchanged(stored_recipe, recipe.model_dump(exclude={"description"}))
        stored = read_json(self.data_description_path)
        current = json.loads(json.dumps(description))  # converts tuples to lists, as in the stored file
        if (model_inputs := current.pop(MODEL_INPUTS_KEY, None)) is not None:
            self._check_model_inputs(recipe, stored.get(MODEL_INPUTS_KEY), model_inputs)
        self._check_unchanged({key: stored.get(key) for key in current}, current, key_path=("data",))

    def check_overwritable(self, recipe: Recipe) -> None:
        """Raise if a new run would delete a file that no run wrote, or one that `recipe` reads."""
        self._check_ownership()
        for key, path in find_checkpoint_paths(recipe).items():
            if path in (self.path, self.checkpoint_path.resolve()):
                raise InputError(
                    f"overwrite=True (CLI: --overwrite) would delete the {'initial' if key == 'start' else key} "
                    f"checkpoint in {self.path}; {_OTHER_DIRECTORY_HINT}"
                )

    def initialize_or_resume(self, recipe: Recipe, description: Mapping[str, Any], overwrite: bool) -> None:
        """Write the recipe and data.json of a new run, or check that the existing run matches them.

        The caller must have entered `lock_directory`.
        """
        if overwrite:
            self.check_overwritable(recipe)
            for path in self._get_training_output_paths():
                path.unlink(missing_ok=True)
        self.check_same_run(recipe, description)
        if self._has_run_outputs():
            for path in self._get_training_output_paths():  # `write_atomically` leaves these in a killed process
                for temporary_path in self.path.glob(f".partial-*/{path.name}"):
                    shutil.rmtree(temporary_path.parent, ignore_errors=True)
            return
        _write_json(description, self.data_description_path)
        with write_atomically(self.recipe_path) as temporary_path:
            temporary_path.write_text(yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False), encoding="utf-8")

    def write_log(self, history: Sequence[LogRow]) -> None:
        with (
            write_atomically(self.log_path) as temporary_path,
            temporary_path.open("w", newline="", encoding="utf-8") as file,
        ):
            csv.writer(file).writerows([LogRow._fields, *history])

    def _get_training_output_paths(self) -> list[Path]:
        return [self.scores_path, self.state_path, self.checkpoint_path, self.log_path, self.curve_path]

    def _check_ownership(self) -> None:
        """Raise if a file has the name of a run's output, but the data.json that a run writes first is missing."""
        with suppress(OSError, InputError):
            description = read_json(self.data_description_path)
            if isinstance(description, dict) and {"training", "validation", "processes"} <= description.keys():
                return
        for path in (self.recipe_path, self.data_description_path, *self._get_training_output_paths()):
            check_absent(path, "a training run")

    def _check_model_inputs(self, recipe: Recipe, stored: Any, current: dict[str, Any]) -> None:
        """Compare the results of `describe_model_inputs`. Without a `stored` one, use the checkpoint's header."""
        if stored is not None:
            normalized = {key: entry | {"spec": normalize_spec(entry["spec"])} for key, entry in stored.items()}
            self._check_unchanged(normalized, current)
        elif self.checkpoint_path.exists():
            checkpoint_model = load_model(self.checkpoint_path)
            if recipe.model:
                self._check_unchanged(normalize_spec(checkpoint_model.spec), current["model"]["spec"], ("model.spec",))
            if start_path := find_checkpoint_paths(recipe).get("start"):
                stored_provenance = checkpoint_model.provenance.get("start")
                self._check_unchanged(stored_provenance, load_model(start_path).provenance, ("start.provenance",))

    def _has_run_outputs(self) -> bool:
        return any(path.exists() for path in (self.checkpoint_path, self.state_path, self.scores_path))

    def _check_unchanged(self, stored: Any, current: Any, key_path: tuple[object, ...] = ()) -> None:
        """Compare two nested values, and raise an error that names the first key at which they differ."""
        if isinstance(stored, dict) and isinstance(current, dict):
            for key in stored | current:
                self._check_unchanged(stored.get(key), current.get(key), (*key_path, key))
        elif isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
            for index, (stored_item, current_item) in enumerate(zip(stored, current, strict=True)):
                self._check_unchanged(stored_item, current_item, (*key_path, index))
        elif stored != current:
            raise InputError(
                f"{self.path} contains a different run: {'.'.join(map(str, key_path))} was {stored!r:.80}, "
                f"and is now {current!r:.80}; {_OTHER_DIRECTORY_HINT}, or {_OVERWRITE_HINT}"
            )


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Create the directory `path`, and hold an exclusive lock on it. The OS releases the lock of a killed process.

    Raises:
        InputError: If another run or study holds the lock.
    """
    path.mkdir(parents=True, exist_ok=True)
    lock_path = path / LOCK_FILENAME
    try:
        lock = FileLock(lock_path).acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"{path} is in use by an active training run or study; wait for it to exit, or {_OTHER_DIRECTORY_HINT}"
        ) from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file
                lock_path.unlink()


def check_absent(path: Path, writer: str) -> None:
    """Raise if the output `path` exists. The caller has established that `writer` did not write it."""
    if os.path.lexists(path):
        raise InputError(
            f"{path} would be replaced, but {writer} did not write it; move it, or {_OTHER_DIRECTORY_HINT}"
        )


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON ({error})") from error


def _write_json(values: Any, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(values, indent=1) + "\n", encoding="utf-8")


def save_state(state: Any, path: Path) -> None:
    """Write nested dicts, lists and tuples of tensors and JSON values as one safetensors file.

    Unlike a Lightning checkpoint, the file is not a pickle, so loading it cannot execute code.
    """
    tensors: dict[str, Tensor] = {}

    def encode_value(value: Any) -> Any:
        if isinstance(value, Tensor):
            # Fused optimizers need their state in the memory layout of its parameter, so the layout is stored too.
            memory_order = sorted(range(value.ndim), key=value.stride, reverse=True)
            name = str(len(tensors))
            tensors[name] = value.detach().permute(memory_order).to("cpu", copy=True).contiguous()
            return {"tensor": name, "dims": [memory_order.index(dim) for dim in range(value.ndim)]}
        if isinstance(value, dict):
            return {"items": [[key, encode_value(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return [encode_value(item) for item in value]
        return value

    header = {"format_version": STATE_FORMAT_VERSION, "state": json.dumps(encode_value(state))}
    with write_atomically(path) as temporary_path:
        try:
            safetensors.torch.save_file(tensors, temporary_path, header)
        except SafetensorError as error:  # safetensors reports I/O errors with its own type
            raise OSError(f"cannot write {path}: {error}") from error


def load_state(path: Path) -> Any:
    """Read a file written by `save_state`. Tensors are loaded on the CPU, and tuples become lists."""

    def decode_object(value: dict[str, Any]) -> Any:
        if "items" in value:
            return dict(value["items"])
        return file.get_tensor(value["tensor"]).clone().permute(value["dims"])

    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if (version := header.get("format_version")) != STATE_FORMAT_VERSION:
                raise InputError(
                    f"{path}: expected a training state with format_version {STATE_FORMAT_VERSION!r}, got {version!r}"
                )
            return json.loads(header["state"], object_hook=decode_object)
    except SafetensorError as error:
        raise InputError(f"{path}: corrupt training state ({error}); to start a new run, {_OVERWRITE_HINT}") from error


def plot_training_curves(history: Sequence[LogRow], checkpoint_step: int, path: Path) -> None:
    """Plot the training loss and the validation PSNR gain, and mark the step of the saved checkpoint."""
    from matplotlib.figure import Figure

    losses = {row.step: row.loss for row in history if row.loss is not None}
    gains = {row.step: row.gain for row in history if row.gain is not None}
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    loss_axes, gain_axes = figure.subplots(1, 2, sharex=True)
    loss_axes.plot(list(losses), list(losses.values()), marker=".")
    loss_axes.set(xlabel="Step", ylabel="Training loss", yscale="log")
    gain_axes.plot(list(gains), list(gains.values()), marker=".")
    gain_axes.axvline(checkpoint_step, color="gray", linestyle=":", label=f"Checkpoint: step {checkpoint_step}")
    gain_axes.set(xlabel="Step", ylabel="Validation PSNR over bicubic (dB)")
    gain_axes.legend()
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=120)
