"""Super-resolution from file to file, streamed tile by tile."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hsrblocks.data import Cube, open_cube
from hsrblocks.data.formats import BAND_IMAGE_DRIVER_BY_SUFFIX, StorageOptions, list_input_files, list_output_files
from hsrblocks.data.lazy import wrap_read_errors
from hsrblocks.data.preview import save_comparison
from hsrblocks.data.writing import GDAL_SIDECAR_SUFFIXES, check_output, check_writable, create_cube
from hsrblocks.errors import InputError
from hsrblocks.inference.pipeline import Upscaler, declare_fill_value
from hsrblocks.inference.report import CorrectionReport


class UpscaleJob(NamedTuple):
    """The paths of one input cube, its output and an optional before-and-after preview image."""

    input_path: Path
    output_path: Path
    preview_path: Path | None = None


def upscale_files(
    jobs: Sequence[UpscaleJob],
    upscaler: Upscaler,
    *,
    storage: StorageOptions | None = None,
    overwrite: bool = False,
    nodata: float | None = None,
    on_progress: Callable[[UpscaleJob, float], None] = lambda job, fraction: None,
    on_complete: Callable[[UpscaleJob, Cube, CorrectionReport], None] = lambda job, template, report: None,
    **read_options: Any,
) -> None:
    """Validate all jobs, then run them in order.

    Args:
        jobs: The files to read and write.
        upscaler: The model and its inference options.
        storage: Options of the output format.
        overwrite: Whether to replace existing outputs. Inputs are never replaced.
        nodata: Overrides the nodata value of the input files. If neither is set, `detect_fill_value` provides it.
        on_progress: Called with the job and the fraction of its output that has been written.
        on_complete: Called with each completed job, its output template and the corrections that were applied.
        **read_options: Passed to `open_cube`.
    """
    storage = storage or StorageOptions()
    _check_output_paths(jobs, overwrite)

    @contextmanager
    def open_job(job: UpscaleJob, job_nodata: float | None) -> Iterator[tuple[Cube, Cube, StorageOptions]]:
        """Yield the input cube, the output template and the storage options of `job`."""
        with open_cube(job.input_path, **read_options) as cube:
            if job_nodata is not None:
                cube = replace(cube, nodata=job_nodata)
            with _prefix_errors(job.input_path):
                template = upscaler.create_output_template(cube)
            yield cube, template, replace(storage, chunk_side=upscaler.create_tiling(cube).chunk_size)

    nodata_values = []
    reserved_bytes = 0
    for job in jobs:
        with open_job(job, nodata) as (cube, template, job_storage):
            check_output(job.output_path, template, job_storage, overwrite, reserved_bytes)  # before reading any data
            reserved_bytes += template.data.nbytes
            with _prefix_errors(job.input_path):
                nodata_values.append(declare_fill_value(cube, job.input_path).nodata)

    for job, job_nodata in zip(jobs, nodata_values, strict=True):
        report = CorrectionReport()
        with (
            open_job(job, job_nodata) as (cube, template, job_storage),
            create_cube(job.output_path, template, job_storage, overwrite) as write_tile,
        ):
            written_count = 0
            max_varying_count = -1
            on_progress(job, 0)
            for tile in upscaler.iterate_tiles(cube, template, job.output_path.parent, report):
                write_tile(tile.top, tile.left, tile.high_res)
                if job.preview_path and (varying_count := _count_varying_values(tile.low_res)) > max_varying_count:
                    max_varying_count = varying_count
                    preview_tile = tile
                written_count += tile.high_res.size
                on_progress(job, written_count / template.data.size)
        if job.preview_path:
            save_comparison(job.preview_path, preview_tile.low_res, replace(template, data=preview_tile.high_res))
        on_complete(job, template, report)


@contextmanager
def _prefix_errors(path: Path) -> Iterator[None]:
    """Add `path` to the message of an `InputError`, unless a failed read has already added it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {str(error).removeprefix(f'{path}: ')}") from error


def _count_varying_values(cube: Cube) -> int:
    """Count the vertically adjacent pairs of valid values that differ."""
    valid = cube.valid()
    return int(np.count_nonzero(valid[1:] & valid[:-1] & (cube.data[1:] != cube.data[:-1])))


def _check_output_paths(jobs: Sequence[UpscaleJob], overwrite: bool) -> None:
    """Raise `InputError` if an output file would alter an input, is shared by two jobs or is not writable."""
    input_by_file_id: dict[object, Path] = {}
    for job in jobs:
        with wrap_read_errors(job.input_path):
            for path in (job.input_path, *list_input_files(job.input_path)):
                if path.exists():
                    input_by_file_id[_get_file_id(path)] = job.input_path

    def find_input(path: Path) -> Path | None:
        # Unlike the operating system, realpath resolves `missing/../name` before `missing` is created.
        resolved_path = Path(os.path.realpath(path))
        return input_by_file_id.get(_get_file_id(resolved_path)) if resolved_path.exists() else None

    input_by_output_name: dict[str, Path] = {}
    for job in jobs:
        output_paths = list(list_output_files(job.output_path))
        sidecar_paths = [Path(f"{output_paths[0]}{suffix}") for suffix in GDAL_SIDECAR_SUFFIXES]  # will be deleted
        if job.preview_path:
            output_paths.append(job.preview_path)
        for path in (*output_paths, *sidecar_paths):
            if input_path := find_input(path):
                raise InputError(f"{path} belongs to the input {input_path}, and inputs are never overwritten")
            if (
                path.suffix.lower() in BAND_IMAGE_DRIVER_BY_SUFFIX
                and path.parent.is_dir()
                and (input_path := find_input(path.parent))
            ):
                raise InputError(f"{path} could be read as a band of the input {input_path}; choose another directory")
            name = os.path.realpath(path).casefold()  # many file systems are case-insensitive
            if name in input_by_output_name:
                raise InputError(f"{input_by_output_name[name]} and {job.input_path} would both be written to {path}")
            input_by_output_name[name] = job.input_path
            check_writable(path, overwrite)


def _get_file_id(path: Path) -> tuple[int, int | Path]:
    """Return a key that is equal for all paths to one file, including hard and symbolic links."""
    status = path.stat()
    return status.st_dev, status.st_ino or path.resolve()
