"""The `hsrblocks evaluate` command."""

import math
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from hsrblocks.cli.app import app, console, stderr_console
from hsrblocks.cli.options import (
    BandAxisOption,
    BlurOption,
    DataOption,
    DeviceOption,
    MultiPathCommand,
    NodataOption,
    VariableOption,
)
from hsrblocks.data.degradation import Degradation
from hsrblocks.errors import InputError, make_unknown_name_error
from hsrblocks.evaluation.scores import ALIGNED_BICUBIC, BICUBIC
from hsrblocks.models.checkpoint import CHECKPOINT_FILENAME
from hsrblocks.models.factory import load_trained_model
from hsrblocks.paths import check_output_path, write_atomically

FORMAT_BY_SUFFIX = {".txt": "table", ".md": "markdown", ".csv": "csv", ".tex": "latex", ".json": "json"}


@app.command("evaluate", cls=MultiPathCommand)
def evaluate_models(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="Pretrained model names, checkpoints or run directories.")
    ],
    data: DataOption = None,
    blur: BlurOption = None,
    convention: Annotated[str, typer.Option("--convention", help="Metric convention: standard or paper.")] = "standard",
    data_range: Annotated[
        float | None,
        typer.Option("--data-range", help="Peak value for PSNR and SSIM. Default: that of the ground truth."),
    ] = None,
    whole: Annotated[
        bool, typer.Option("--whole", help="Score every pixel, including those used in training.")
    ] = False,
    no_corrections: Annotated[
        bool, typer.Option("--no-corrections", help="Score the output of `upscale --no-corrections`.")
    ] = False,
    allow_duplicates: Annotated[
        bool, typer.Option("--allow-duplicates", help="Score every file, including copies of one scene.")
    ] = False,
    output_format: Annotated[
        str | None, typer.Option("--format", help="Output format: table, markdown, csv, latex or json.")
    ] = None,
    output_path: Annotated[
        Path | None, typer.Option("--output", "-o", help="Output file. Its suffix sets the default format.")
    ] = None,
    figure_directory: Annotated[
        Path | None, typer.Option("--figures", help="Output directory for SAM maps, per-band PSNR and spectra.")
    ] = None,
    variable: VariableOption = None,
    band_axis: BandAxisOption = None,
    nodata: NodataOption = None,
    band_step: Annotated[
        int | None, typer.Option("--band-step", min=1, help="Use every Nth band. Default: the value used in training.")
    ] = None,
    device: DeviceOption = None,
) -> None:
    """Downsample and super-resolve cubes, and report PSNR, SSIM, SAM and ERGAS for each model and for bicubic."""
    from hsrblocks.data.splits import ReadOptions
    from hsrblocks.evaluation.comparison import compare_models
    from hsrblocks.evaluation.reports import render_terminal

    output_format = _resolve_output_format(output_format, output_path)
    if convention not in ("standard", "paper"):
        raise make_unknown_name_error("convention", convention, ["standard", "paper"])
    if data_range is not None and convention == "paper":
        raise InputError("--data-range applies only to --convention standard, got --convention paper")
    if data_range is not None and not 0 < data_range < math.inf:
        raise InputError(f"--data-range must be positive and finite, got {data_range}")
    if output_path:
        _check_report_path(output_path, data or [])
    read_options: dict[str, Any] = {"variable": variable, "band_axis": band_axis, "nodata": nodata}
    if band_step:  # if unset, compare_models takes it from the models
        read_options["band_step"] = band_step
    comparison = compare_models(
        {name: load_trained_model(reference) for name, reference in _assign_display_names(models).items()},
        data or [],
        degradation=Degradation.parse(blur, "--blur") if blur else None,
        read_options=ReadOptions(**read_options),
        convention="paper" if convention == "paper" else "standard",
        data_range=data_range,
        whole=whole,
        corrections=not no_corrections,
        allow_duplicates=allow_duplicates,
        figure_directory=figure_directory,
        device=device,
    )
    if output_path:
        with write_atomically(output_path) as temporary_path:
            temporary_path.write_text(comparison.render(output_format), encoding="utf-8")
    if output_path or output_format == "table":
        console.print(render_terminal(*comparison.make_report()))
        return
    sys.stdout.write(comparison.render(output_format))
    if output_format in ("csv", "json"):  # these formats do not include the notes
        for note in comparison.notes:
            stderr_console.print(f"note: {note}")


def _check_report_path(output_path: Path, data: list[Path]) -> None:
    """Raise an `InputError` if `output_path` is a file of an input cube or of a training run."""
    from hsrblocks.data.formats import list_input_files
    from hsrblocks.data.lazy import wrap_read_errors
    from hsrblocks.data.scenes import find_cubes
    from hsrblocks.training.run_directory import RunDirectory

    check_output_path(output_path)
    run = RunDirectory(output_path.parent.resolve())
    run_paths = (run.data_description_path, run.log_path, run.scores_path)
    if (
        run.recipe_path.exists()
        and run.data_description_path.exists()
        and run.path / output_path.name.lower() in run_paths
    ):
        raise InputError(f"--output must not be a file of the training run in {run.path}, got {output_path}")
    if not output_path.exists():
        return
    for cube_path in find_cubes(data):
        with wrap_read_errors(cube_path):
            input_paths = list_input_files(cube_path)
        if any(path.exists() and path.samefile(output_path) for path in input_paths):
            raise InputError(f"--output must not be a file of the input {cube_path}, got {output_path}")


def _resolve_output_format(output_format: str | None, output_path: Path | None) -> str:
    # Checking the suffix keeps a mistyped path from overwriting a cube or a checkpoint.
    if output_path and output_path.suffix.lower() not in FORMAT_BY_SUFFIX:
        raise InputError(f"--output must end in one of {', '.join(FORMAT_BY_SUFFIX)}, got {output_path}")
    if output_format is not None:
        if output_format.lower() not in FORMAT_BY_SUFFIX.values():
            raise make_unknown_name_error("format", output_format, FORMAT_BY_SUFFIX.values())
        return output_format.lower()
    return FORMAT_BY_SUFFIX[output_path.suffix.lower()] if output_path else "table"


def _assign_display_names(references: list[str]) -> dict[str, str]:
    """Map a display name to each model reference: the shortest tail of its path that no other table row has."""
    # Path.resolve() would replace the name of a symbolic link with that of its target.
    reference_by_path = {Path(os.path.abspath(reference)): reference for reference in references}  # noqa: PTH100
    all_parts = [(path.parent if path.name == CHECKPOINT_FILENAME else path).parts for path in reference_by_path]
    reference_by_name = {}
    for parts, reference in zip(all_parts, reference_by_path.values(), strict=True):
        other_rows = [(BICUBIC,), (ALIGNED_BICUBIC,), *(other for other in all_parts if other != parts)]
        for part_count in range(1, len(parts) + 1):
            name = _join_path_tail(parts, part_count)
            if all(_join_path_tail(other, part_count) != name for other in other_rows):
                break
        else:
            name = reference
        reference_by_name[name] = reference
    return reference_by_name


def _join_path_tail(parts: tuple[str, ...], part_count: int) -> str:
    return "/".join(parts[-part_count:]).removesuffix(".safetensors")
