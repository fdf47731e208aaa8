"""`hsrblocks study`."""

from pathlib import Path
from typing import Annotated

import typer

from hsrblocks.cli.app import app, console
from hsrblocks.cli.options import (
    BandAxisOption,
    DataOption,
    DeviceOption,
    MultiPathCommand,
    NodataOption,
    OverridesOption,
    StepsOption,
    VariableOption,
    parse_recipe_overrides,
)


@app.command("study", cls=MultiPathCommand)
def run_study_command(
    study: Annotated[
        str, typer.Argument(help="A bundled study (paper, abu), a YAML file, or a results.json to render as tables.")
    ],
    output_directory: Annotated[Path, typer.Option("--out", help="Output directory. Finished runs in it are skipped.")],
    data: DataOption = None,
    steps: StepsOption = None,
    variable: VariableOption = None,
    band_axis: BandAxisOption = None,
    nodata: NodataOption = None,
    override_texts: OverridesOption = None,
    table_keys: Annotated[
        list[str] | None, typer.Option("--table", metavar="KEY", help="Run only this table, such as III. Repeatable.")
    ] = None,
    recipes: Annotated[
        list[str] | None, typer.Option("--recipe", metavar="NAME", help="Override the study's recipes. Repeatable.")
    ] = None,
    scales: Annotated[
        list[int] | None, typer.Option("--scale", metavar="N", help="Override the study's scales. Repeatable.")
    ] = None,
    seeds: Annotated[
        list[int] | None, typer.Option("--seed", metavar="N", help="Override the study's seeds. Repeatable.")
    ] = None,
    job_count: Annotated[
        int, typer.Option("--jobs", min=1, help="Number of concurrent runs, as processes that share the device.")
    ] = 1,
    device: DeviceOption = None,
) -> None:
    """Train a grid of models, scales and seeds, and write its tables and figures."""
    from hsrblocks.evaluation.reports import render_terminal
    from hsrblocks.studies.config import read_study
    from hsrblocks.studies.runner import run_study
    from hsrblocks.studies.tables import StudyResults
    from hsrblocks.training.recipe_files import make_read_overrides

    if study.lower().endswith(".json"):
        results = StudyResults.read(Path(study))
        results.write_tables(output_directory)
    else:
        selection = {"tables": table_keys, "recipes": recipes, "scales": scales, "seeds": seeds}
        overrides = parse_recipe_overrides(override_texts, steps) + make_read_overrides(variable, band_axis, nodata)
        resolved_study = read_study(study, *overrides, only=selection)
        results = run_study(
            resolved_study, data or [], output_directory, jobs=job_count, device=device, report=console.print
        )
    console.print(render_terminal(*results.make_report()))
    console.print(f"The tables are in {output_directory / 'tables.md'}.")
    if results.unfinished:
        raise typer.Exit(1)
