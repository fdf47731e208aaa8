"""Train the runs of a study, optionally in parallel, and rewrite the results after each one."""

import itertools
import logging
import multiprocessing
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hsrblocks.errors import HsrblocksError, InputError, import_optional
from hsrblocks.evaluation.scores import make_baseline_predictors, make_predictor
from hsrblocks.models import load_model
from hsrblocks.models.spec import read_spec
from hsrblocks.ops.devices import resolve_device
from hsrblocks.studies.config import RunKey, Study
from hsrblocks.studies.tables import RESULTS_FILENAME, StudyResults, StudyRun, check_tables_replaceable
from hsrblocks.training.initialization import find_spec_path
from hsrblocks.training.model_inputs import describe_model_inputs, load_input_models
from hsrblocks.training.recipe import Recipe
from hsrblocks.training.run import train
from hsrblocks.training.run_directory import MODEL_INPUTS_KEY, RunDirectory, RunScores, check_absent, lock_directory
from hsrblocks.training.scoring import select_test_samples
from hsrblocks.training.source import Setting, TrainingDataset

logger = logging.getLogger(__name__)

TrainingTask = Callable[[], str | None]  # returns an error message, or None on success


def run_study(
    study: Study,
    data: Sequence[Path],
    output_directory: Path,
    *,
    jobs: int = 1,
    device: str | None = None,
    report: Callable[[str], None] = lambda line: None,
) -> StudyResults:
    """Train every unfinished run of `study`, and write results.json, the tables and the figures.

    A failed run does not stop the others. The results list it as unfinished.

    Args:
        study: The result of `read_study`.
        data: Paths of cubes, or of directories of cubes.
        output_directory: Directory for the results, with one directory per run under `runs/`.
        jobs: Number of concurrent runs. Above 1 they are spawned processes that share `device`, so the calling script
            needs an `if __name__ == "__main__"` guard.
        device: Training device. Defaults to the accelerator if there is one, otherwise the CPU.
        report: Called with a status line at the start and after each run.
    """
    import_optional("matplotlib", "train")
    output_directory = output_directory.expanduser().resolve()
    directories = {key: RunDirectory(output_directory / "runs" / str(key)) for key in study.runs}
    settings, descriptions = _validate_runs(study, data, directories)
    figure_stems = _reserve_outputs(study, output_directory)

    def write_results(unfinished: Mapping[RunKey, str]) -> StudyResults:
        results = _collect_results(study, directories, unfinished, settings)
        results.figures = figure_stems
        results.write(output_directory)
        return results

    with lock_directory(output_directory):
        unfinished = {key: "not run yet" for key, directory in directories.items() if not directory.is_finished()}
        report(f"{len(directories)} runs, of which {len(directories) - len(unfinished)} are finished.")
        results = write_results(unfinished)

        job_count = min(jobs, len(unfinished))
        tasks = {
            key: partial(_train_run, study.runs[key], data, directories[key], descriptions[key], device, job_count)
            for key in unfinished
        }
        for key, error_message in _execute_tasks(tasks, job_count):
            if error_message:
                unfinished[key] = error_message
            else:
                del unfinished[key]
            results = write_results(unfinished)
            report(f"{key}: {error_message or _summarize_run(directories[key])}")

        for stem, keys in study.figures.items():
            checkpoint_paths = {key.name: directories[key].checkpoint_path for key in keys if key not in unfinished}
            if checkpoint_paths:
                dataset = _build_cpu_dataset(study.runs[keys[0]], data)
                _draw_figure(checkpoint_paths, dataset, resolve_device(device), output_directory / f"{stem}.png")
    return results


def _validate_runs(
    study: Study, data: Sequence[Path], directories: Mapping[RunKey, RunDirectory]
) -> tuple[dict[str, Any], dict[RunKey, dict[str, Any]]]:
    """Check the specs, the data and the existing runs before any training.

    Returns:
        `StudyResults.settings`, and the entries that the data.json of each run must have.
    """
    for model in {str(recipe.model) for recipe in study.runs.values()}:
        read_spec(find_spec_path(model))
    settings: dict[str, Any] = {}
    input_models_by_group = {}
    descriptions = {}
    for key, recipe in study.runs.items():
        group_name = f"{key.recipe}_x{key.scale}"
        if group_name not in settings:
            dataset = _build_cpu_dataset(recipe, data)
            input_models_by_group[group_name] = load_input_models(recipe)
            samples, exclusions = select_test_samples(recipe, dataset, input_models_by_group[group_name])
            if exclusions:
                raise InputError(f"{exclusions[0]}; hold out other data with data.test_files")
            if not samples:
                raise InputError(f"the recipe {key.recipe} has no test split, which a study needs for its scores")
            shared_values = recipe.model_dump(mode="json", exclude={"model", "seed", "description", "start"})
            settings[group_name] = {"recipe": shared_values, "data": dataset.describe()}
        model_inputs = describe_model_inputs(recipe, input_models_by_group[group_name])
        descriptions[key] = settings[group_name]["data"] | {MODEL_INPUTS_KEY: model_inputs}
        directories[key].check_same_run(recipe, descriptions[key])
    return settings, descriptions


def _reserve_outputs(study: Study, output_directory: Path) -> list[str]:
    """Raise if an output would replace a file that no study wrote, and return `StudyResults.figures`."""
    results_path = output_directory / RESULTS_FILENAME
    try:
        reserved_stems = StudyResults.read(results_path).figures
    except (InputError, FileNotFoundError):
        check_absent(results_path, "a study")
        reserved_stems = []
    if reserved_stems is None:
        reserved_stems = list(study.figures)
    check_tables_replaceable(output_directory)
    for stem in study.figures:
        if stem not in reserved_stems:
            check_absent(output_directory / f"{stem}.png", "a study")
    return sorted({*reserved_stems, *study.figures})


def _build_cpu_dataset(recipe: Recipe, data: Sequence[Path]) -> TrainingDataset:
    return recipe.data.build(Setting(data, recipe.scale, torch.device("cpu"), recipe.seed))


def _train_run(
    recipe: Recipe,
    data: Sequence[Path],
    directory: RunDirectory,
    description: Mapping[str, Any],
    device: str | None,
    job_count: int,
) -> str | None:
    """Train one run. Return a one-line error message if it fails, otherwise None."""
    try:
        train(recipe, data, directory.path, device=device)
        directory.check_same_run(recipe, description)  # a spec or a cube may have been edited since the study started
    except Exception as error:  # one failing model must not abort the remaining runs
        if not isinstance(error, HsrblocksError | OSError):
            logger.exception("%s failed", directory.path)
        first_line, _, _ = str(error).partition("\n")
        # The message is stored in results.json, which must not contain local paths.
        return first_line.replace(str(directory.path), "<run directory>") or type(error).__name__
    scores = RunScores.read(directory.scores_path)
    scores.jobs = job_count
    scores.write(directory.scores_path)
    return None


def _execute_tasks(tasks: Mapping[RunKey, TrainingTask], job_count: int) -> Iterator[tuple[RunKey, str | None]]:
    """Yield each task's key and result as it completes, using worker processes if `job_count` exceeds 1."""
    if job_count <= 1:
        for key, task in tasks.items():
            yield key, task()
        return
    thread_count = max(torch.get_num_threads() // job_count, 1)
    pending_keys = iter(tasks)
    running: dict[Future, RunKey] = {}
    try:
        with ProcessPoolExecutor(
            job_count, multiprocessing.get_context("spawn"), initializer=torch.set_num_threads, initargs=(thread_count,)
        ) as pool:
            while True:
                # Submit only to idle workers, because queued tasks would still start after Ctrl-C.
                for key in itertools.islice(pending_keys, job_count - len(running)):
                    running[pool.submit(tasks[key])] = key
                if not running:
                    return
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    yield running.pop(future), future.result()
    except BrokenProcessPool as error:
        raise HsrblocksError(
            f"a worker process was terminated, possibly out of memory; resume with jobs below {job_count} (CLI: --jobs)"
        ) from error


def _collect_results(
    study: Study, directories: Mapping[RunKey, RunDirectory], unfinished: Mapping[RunKey, str], settings: dict[str, Any]
) -> StudyResults:
    runs = [
        StudyRun.from_json_value(RunScores.read(directory.scores_path).to_dict() | key._asdict(), directory.scores_path)
        for key, directory in directories.items()
        if key not in unfinished
    ]
    return StudyResults(
        description=study.description,
        tables=study.tables,
        settings=settings,
        runs=runs,
        unfinished={str(key): reason for key, reason in unfinished.items()},
    )


def _summarize_run(directory: RunDirectory) -> str:
    scores = RunScores.read(directory.scores_path)
    return f"{scores.psnr:.2f} dB after {scores.train_seconds:.0f} s"


def _draw_figure(
    checkpoint_paths: Mapping[str, Path], dataset: TrainingDataset, device: torch.device, path: Path
) -> None:
    """Compare the checkpoints with bicubic on the first test sample."""
    from hsrblocks.evaluation.figures import compute_figure_data, draw_maps

    sample = dataset.get_test_samples()[0]
    predictors = make_baseline_predictors(sample.degradation.phase, device)
    for name, checkpoint_path in checkpoint_paths.items():
        predictors[name] = make_predictor(load_model(checkpoint_path).to(device))
    figure_data = {name: compute_figure_data(predictor(sample), sample) for name, predictor in predictors.items()}
    draw_maps(figure_data, sample, path)
