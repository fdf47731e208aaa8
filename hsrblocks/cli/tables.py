"""`hsrblocks tables`."""

from pathlib import Path
from typing import Annotated

import typer

from hsrblocks.cli.app import app, console
from hsrblocks.cli.options import DeviceOption
from hsrblocks.errors import InputError
from hsrblocks.paths import check_output_path, write_atomically

TEXT_SUFFIXES = (".md", ".markdown", ".txt")


@app.command("tables")
def print_paper_tables(
    results_directory: Annotated[
        Path | None, typer.Option("--results", help="Directory of finished runs. Adds the PSNR and SSIM columns.")
    ] = None,
    scene: Annotated[
        str | None, typer.Option("--scene", help="Scene whose scores to show, if the runs cover several.")
    ] = None,
    device: DeviceOption = None,
    output_path: Annotated[
        Path | None, typer.Option("--output", "-o", help="Also write the tables to this Markdown file.")
    ] = None,
) -> None:
    """Print Tables II and III of the HSRMamba paper, with parameters, MACs and latency measured on this machine."""
    from hsrblocks.studies.paper_tables import build_paper_tables

    if output_path is not None:
        check_output_path(output_path)
        # Checking the suffix keeps a mistyped path from overwriting a cube, a checkpoint or a run's scores.
        if output_path.exists() and output_path.suffix.lower() not in TEXT_SUFFIXES:
            raise InputError(
                f"--output replaces only a file that ends in one of {', '.join(TEXT_SUFFIXES)}, got {output_path}"
            )
    tables = build_paper_tables(results_directory, scene, device)
    console.print(tables.render_page(for_terminal=console.is_terminal), end="")
    if output_path is not None:
        with write_atomically(output_path) as temporary_path:
            temporary_path.write_text(tables.render_page(), encoding="utf-8")
