"""The `hsrblocks upscale` command."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from hsrblocks.cli.app import app, console, stderr_console
from hsrblocks.cli.options import BandAxisOption, DeviceOption, NodataOption, VariableOption
from hsrblocks.data.cube import Cube, describe_array
from hsrblocks.data.formats import READABLE_FORMATS, WRITABLE_FORMATS, StorageOptions
from hsrblocks.data.formats.envi import paths as envi_paths
from hsrblocks.errors import InputError, make_unknown_name_error
from hsrblocks.inference import CorrectionReport, UpscaleJob, Upscaler, upscale_files
from hsrblocks.networks import Network

SUFFIX_BY_FORMAT = {"tif": ".tif", "envi": ".hdr", "mat": ".mat", "npy": ".npy", "npz": ".npz"}
PREVIEW_SUFFIXES = (".png", ".jpg", ".jpeg")


@app.command("upscale")
def upscale_cubes(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT... OUTPUT", help="Input cubes, then an output file (for one input) or an output directory."
        ),
    ],
    scale: Annotated[
        int | None, typer.Option("--scale", help="Upsampling factor. Default: the model's scale, or 4.")
    ] = None,
    model: Annotated[
        str | None, typer.Option("--model", help="Pretrained model name (see `hsrblocks list`) or checkpoint path.")
    ] = None,
    device: DeviceOption = None,
    blur: Annotated[
        str | None,
        typer.Option(
            "--blur",
            help="The sensor's PSF, such as 'gaussian,fwhm=1.2' (in input pixels), or 'auto' to infer it from the "
            "image. Default: a narrow PSF, or the one that the model was fine-tuned on.",
        ),
    ] = None,
    no_corrections: Annotated[
        bool,
        typer.Option(
            "--no-corrections",
            help="Do not exclude hot pixels and noisy bands from the model, clamp negative values or correct means.",
        ),
    ] = False,
    dtype: Annotated[
        str | None, typer.Option("--dtype", help="Output data type, such as float32. Default: the input's.")
    ] = None,
    ensemble: Annotated[
        bool, typer.Option("--ensemble", help="Self-ensemble: average over 8 flips and rotations, at 8 times the cost.")
    ] = False,
    preview: Annotated[
        bool,
        typer.Option(
            "--preview", help="Save a before-and-after image to OUTPUT_preview.png, or to the .png path that follows."
        ),
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Overwrite existing outputs. Inputs are never overwritten.")
    ] = False,
    variable: VariableOption = None,
    band_axis: BandAxisOption = None,
    nodata: NodataOption = None,
    tile: Annotated[
        int | None, typer.Option("--tile", help="Tile stride in input pixels. Smaller values use less memory.")
    ] = None,
    file_format: Annotated[
        str | None, typer.Option("--format", help="File format in an output directory: tif, envi, mat, npy or npz.")
    ] = None,
    interleave: Annotated[
        str | None, typer.Option("--interleave", help="Interleave of ENVI output: bip (default), bil or bsq.")
    ] = None,
    byte_order: Annotated[
        str | None, typer.Option("--byte-order", help="Byte order of ENVI output: little (default) or big.")
    ] = None,
    mat_version: Annotated[
        str | None, typer.Option("--mat-version", help="Version of MATLAB output: 5 or 7.3. Default: chosen by size.")
    ] = None,
) -> None:
    """Super-resolve cubes of any size, preserving their georeferencing."""
    storage = StorageOptions(interleave, byte_order, mat_version)
    with _print_unique_warnings(), _create_progress_bar() as progress_bar:
        upscaler = Upscaler(
            model,
            scale=scale,
            device=device,
            dtype=dtype,
            tile=tile,
            ensemble=ensemble,
            blur=blur,
            corrections=not no_corrections,
        )
        jobs = _create_jobs(paths, upscaler.scale, file_format, preview)
        task_id = progress_bar.add_task("")

        def update_progress(job: UpscaleJob, fraction: float) -> None:
            progress_bar.update(task_id, completed=100 * fraction, description=job.input_path.name)

        def print_summary(job: UpscaleJob, template: Cube, report: CorrectionReport) -> None:
            if job is jobs[0] and blur is None and upscaler.model.is_blur_conditioned:
                console.print(_describe_default_blur(upscaler.model))
            summary = f"{job.output_path}: {describe_array(template.data)}"
            if job.preview_path:
                summary += f", and {job.preview_path}"
            console.print(summary)
            if corrections := report.format_summary():
                console.print(f"  {corrections} (--no-corrections disables this)")
            progress_bar.reset(task_id)

        upscale_files(
            jobs,
            upscaler,
            storage=storage,
            overwrite=overwrite,
            nodata=nodata,
            variable=variable,
            band_axis=band_axis,
            on_progress=update_progress,
            on_complete=print_summary,
        )


def _describe_default_blur(model: Network) -> str:
    degradation = model.get_trained_degradation()
    assumption = "a narrow PSF" if degradation is None else f"the PSF that the model was trained on ({degradation})"
    return f"assumed {assumption}; pass --blur if the sensor's is known"


def _create_jobs(paths: list[str], scale: int, file_format: str | None, preview: bool) -> list[UpscaleJob]:
    """Split the positional arguments into inputs, outputs and previews."""
    image_arguments = [path for path in paths if preview and Path(path).suffix.lower() in PREVIEW_SUFFIXES]
    cube_arguments = [path for path in paths if path not in image_arguments]
    if len(cube_arguments) < 2:
        raise InputError("expected an input path and an output path, as in: hsrblocks upscale scene.hdr out.tif")
    if file_format not in (None, *SUFFIX_BY_FORMAT):
        raise make_unknown_name_error("format", file_format, SUFFIX_BY_FORMAT)
    *input_arguments, output_argument = cube_arguments
    input_paths = [Path(argument).expanduser() for argument in input_arguments]
    output = Path(output_argument).expanduser()

    has_multiple_inputs = len(input_paths) > 1
    if output.is_dir() or output_argument.endswith(("/", os.sep)) or (has_multiple_inputs and not output.suffix):
        output_paths = [output / _get_output_filename(path, scale, file_format) for path in input_paths]
    elif has_multiple_inputs or file_format:
        raise InputError(f"with several inputs or --format, OUTPUT must be a directory such as out/, got {output}")
    else:
        output_paths = [output]

    if image_arguments and (has_multiple_inputs or len(image_arguments) > 1):
        raise InputError("--preview takes one path, and only for a single input; pass --preview without a path")
    jobs = []
    for input_path, output_path in zip(input_paths, output_paths, strict=True):
        preview_path = None
        if image_arguments:
            preview_path = Path(image_arguments[0]).expanduser()
        elif preview:
            preview_path = output_path.with_name(f"{output_path.stem}_preview.png")
        jobs.append(UpscaleJob(input_path, output_path, preview_path))
    return jobs


def _get_output_filename(input_path: Path, scale: int, file_format: str | None) -> str:
    """Return `<stem>_x<scale><suffix>`. The format defaults to the input's if it is writable, or else to GeoTIFF."""
    input_suffix = input_path.suffix.lower()
    if file_format:
        output_suffix = SUFFIX_BY_FORMAT[file_format]
    elif input_suffix in WRITABLE_FORMATS:
        output_suffix = input_suffix
    elif input_suffix in READABLE_FORMATS or input_path.is_dir():
        output_suffix = ".tif"
    else:  # an ENVI data file can have any suffix
        output_suffix = ".hdr"
    has_known_suffix = input_suffix in (*READABLE_FORMATS, *envi_paths.SUFFIXES)
    stem = input_path.stem if has_known_suffix and input_path.name else input_path.resolve().name
    return f"{stem}_x{scale}{output_suffix}"


def _create_progress_bar() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=stderr_console,
        transient=True,
        redirect_stdout=console.is_terminal,
        disable=not stderr_console.is_terminal,
    )


@contextmanager
def _print_unique_warnings() -> Iterator[None]:
    """Print each distinct message of the library's loggers once. Each file is opened twice: to validate and to run."""
    printed_messages: set[str] = set()

    class DeduplicatingHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            message = record.getMessage()
            if message not in printed_messages:
                printed_messages.add(message)
                print(f"note: {message}", file=sys.stderr)

    logger = logging.getLogger("hsrblocks")
    handler = DeduplicatingHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
