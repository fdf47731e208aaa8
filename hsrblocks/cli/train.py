"""`hsrblocks train`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from hsrblocks.cli.app import app, console
from hsrblocks.cli.options import (
    BandAxisOption,
    BlurOption,
    DataOption,
    DeviceOption,
    MultiPathCommand,
    NodataOption,
    OverridesOption,
    StepsOption,
    VariableOption,
    parse_recipe_overrides,
)
from hsrblocks.data.degradation import Degradation

if TYPE_CHECKING:
    from hsrblocks.training.run_directory import LogRow, ProgressCallback


@app.command("train", cls=MultiPathCommand)
def train_model(
    recipe: Annotated[
        str, typer.Argument(help="A model name (hsrmamba_x4), a recipe name (paviau/sspsr_x8, adapt) or a YAML file.")
    ],
    output_directory: Annotated[
        Path, typer.Option("--out", help="Output directory. Repeat the command to resume an interrupted run.")
    ],
    # The shared option types take their flags from these parameter names.
    data: DataOption = None,
    steps: StepsOption = None,
    initial_checkpoint: Annotated[
        str | None, typer.Option("--start", help="Initial weights: a pretrained model name or a checkpoint path.")
    ] = None,
    blur: BlurOption = None,
    variable: VariableOption = None,
    band_axis: BandAxisOption = None,
    nodata: NodataOption = None,
    override_texts: OverridesOption = None,
    device: DeviceOption = None,
    device_count: Annotated[
        int, typer.Option("--devices", min=1, help="Number of processes per node, one per GPU.")
    ] = 1,
    node_count: Annotated[
        int, typer.Option("--nodes", min=1, help="Number of nodes. Run this command on each of them.")
    ] = 1,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Delete the run in --out and start a new one.")
    ] = False,
) -> None:
    """Train a model on your cubes, or fine-tune a pretrained one."""
    from hsrblocks.training.recipe_files import make_read_overrides, read_recipe
    from hsrblocks.training.run import train

    overrides = parse_recipe_overrides(override_texts, steps) + make_read_overrides(variable, band_axis, nodata)
    if initial_checkpoint:
        overrides.insert(0, {"start": initial_checkpoint})
    if blur:  # every key is dumped, so this replaces the recipe's degradation instead of merging with it
        overrides.insert(0, {"data": {"degradation": Degradation.parse(blur, "--blur").model_dump()}})
    resolved_recipe = read_recipe(recipe, *overrides)
    with _display_progress() as progress:
        scores = train(
            resolved_recipe,
            data or [],
            output_directory,
            device=device,
            devices=device_count,
            nodes=node_count,
            overwrite=overwrite,
            progress=progress,
        )
    if scores is not None:
        _print_summary(scores, output_directory)


def _print_summary(scores: dict[str, Any], output_directory: Path) -> None:
    from hsrblocks.evaluation.reports import make_score_table, render_terminal

    if "psnr" in scores:
        title = f"Test split of {scores['scene']}, {scores['convention']} convention"
        console.print(render_terminal([make_score_table(title, scores["baselines"] | {scores["model"]: scores})], []))
    console.print(
        f"Kept step {scores['kept_step']} of {scores['steps']}: {scores['validation_gain']:+.2f} dB over bicubic on "
        f"validation, after {scores['train_seconds']:.0f} s of training. The run is in {output_directory}."
    )


@contextmanager
def _display_progress() -> Iterator["ProgressCallback"]:
    """Yield a callback that prints a line for each validation and, in a terminal, updates a progress bar."""
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}")
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)

    def report_step(step: int, total_steps: int, history: Sequence["LogRow"]) -> None:
        if not bar.tasks:
            bar.start()
            bar.add_task("", total=total_steps, completed=step)
            if step > 1:
                console.print(f"Resumed after step {step - 1}.")
            elif history:
                console.print(f"start  validation {history[0].gain:+.2f} dB over bicubic")
        (task_id,) = bar.task_ids
        bar.update(task_id, completed=step)
        if history and (row := history[-1]).step == step:
            bar.update(task_id, description=f"loss {row.loss:.4g}")
            if row.gain is not None:
                console.print(
                    f"step {step}/{total_steps}  {row.seconds:.0f} s  loss {row.loss:.4g}  "
                    f"validation {row.gain:+.2f} dB"
                )

    try:
        yield report_step
    finally:
        if bar.tasks:
            bar.stop()
