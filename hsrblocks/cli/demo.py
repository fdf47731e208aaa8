"""The `hsrblocks demo` command."""

import itertools
import os
from pathlib import Path
from typing import Annotated

import typer

from hsrblocks.cli.app import app, console
from hsrblocks.cli.options import DeviceOption
from hsrblocks.errors import InputError
from hsrblocks.models.factory import load_trained_model
from hsrblocks.ops.devices import resolve_device
from hsrblocks.paths import check_output_path
from hsrblocks.terminal import escape_control_characters

DEFAULT_OUTPUT_STEM = "hsrblocks-demo"


@app.command("demo")
def run_demo_command(
    model: Annotated[str, typer.Option("--model", help="Pretrained model name or checkpoint path.")] = "hsrmamba_x4",
    output_path: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help=f"Output PNG file. Default: {DEFAULT_OUTPUT_STEM}.png, numbered if it exists."
        ),
    ] = None,
    device: DeviceOption = None,
) -> None:
    """Downsample and super-resolve the Indian Pines scene, compare the scores with bicubic, and save an image."""
    from hsrblocks.evaluation.demo import run_demo
    from hsrblocks.evaluation.reports import render_terminal

    output_path = output_path or _find_unused_output_path()
    # Checking the suffix keeps a mistyped path from overwriting a cube or a checkpoint.
    if output_path.suffix.lower() != ".png":
        raise InputError(f"--output must end in .png, got {output_path}")
    check_output_path(output_path)
    console.print("Super-resolving Indian Pines. The first run also compiles the kernels, which takes about 30 s.\n")
    model_name = escape_control_characters(Path(model).stem)
    table, notes = run_demo(model_name, load_trained_model(model).to(resolve_device(device)), output_path)
    console.print(render_terminal([table], [*notes, f"Saved the image to {output_path.absolute()}"]))


def _find_unused_output_path() -> Path:
    """Return the first of hsrblocks-demo.png, hsrblocks-demo-2.png and so on that does not exist."""
    suffixes = ("" if number == 1 else f"-{number}" for number in itertools.count(1))
    paths = (Path(f"{DEFAULT_OUTPUT_STEM}{suffix}.png") for suffix in suffixes)
    return next(path for path in paths if not os.path.lexists(path))
