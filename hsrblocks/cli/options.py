"""Options that several commands share, and their parsers."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

DataOption = Annotated[
    list[Path] | None, typer.Option("--data", metavar="PATH...", help="Cubes, or directories of cubes.")
]
StepsOption = Annotated[int | None, typer.Option("--steps", min=1, help="Number of training steps.")]
OverridesOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a recipe value, such as optimizer.lr=3e-4."),
]
DeviceOption = Annotated[
    str | None, typer.Option("--device", help="Device, such as cpu or cuda:1. Default: the accelerator, if available.")
]
VariableOption = Annotated[
    str | None, typer.Option("--variable", help="Name of the cube's variable in a file with several arrays.")
]
BandAxisOption = Annotated[
    int | None, typer.Option("--band-axis", help="Band axis of an array without metadata: 0, 1 or 2.")
]
NodataOption = Annotated[
    float | None, typer.Option("--nodata", help="Nodata value of the input. Default: from the file's metadata.")
]
BlurOption = Annotated[
    str | None,
    typer.Option(
        "--blur",
        help="Degradation type (bicubic, matlab, box or gaussian) and optional parameters, such as "
        "'gaussian,fwhm=1.2,phase=corner,snr=40'.",
    ),
]


class MultiPathCommand(TyperCommand):
    """A command whose `--data` option takes all paths up to the next option, so that shell globs work."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        expanded_args: list[str] = []
        follows_data_path = False
        for argument in args:
            if follows_data_path and not argument.startswith("-"):
                expanded_args.append("--data")
            follows_data_path = expanded_args[-1:] == ["--data"] or argument.startswith("--data=")
            expanded_args.append(argument)
        return super().parse_args(ctx, expanded_args)


def parse_recipe_overrides(assignments: list[str] | None, steps: int | None) -> list[dict[str, Any]]:
    """Convert the values of `--set` and `--steps` to recipe overrides, in increasing order of precedence."""
    from hsrblocks.training.recipe_files import parse_override

    overrides = [parse_override(assignment) for assignment in assignments or []]
    if steps:
        overrides.append({"schedule": {"steps": steps}})
    return overrides
