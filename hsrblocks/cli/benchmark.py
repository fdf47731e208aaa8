"""The `hsrblocks benchmark` command."""

from typing import Annotated

import torch
import typer

from hsrblocks.cli.app import app, console
from hsrblocks.cli.options import DeviceOption
from hsrblocks.errors import UnavailableError, make_unknown_name_error
from hsrblocks.ops.devices import resolve_device
from hsrblocks.ops.scan import get_unavailable_reason


@app.command("benchmark")
def run_benchmarks(
    groups: Annotated[
        list[str] | None, typer.Argument(help="Groups to run: scan, blocks, models or training. Default: all.")
    ] = None,
    baseline: Annotated[
        str | None, typer.Option("--peer", help="Compare with this baseline only: mambapy or mamba_ssm.")
    ] = None,
    seconds: Annotated[float, typer.Option("--seconds", min=0, help="Time spent measuring each case.")] = 2.0,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown tables.")] = False,
    device: DeviceOption = None,
) -> None:
    """Check the kernels against a float64 reference, and time them against the installed baselines."""
    from hsrblocks.benchmark.cases import BENCHMARK_GROUPS
    from hsrblocks.benchmark.runner import BASELINES, list_available_baselines, run_benchmark_group
    from hsrblocks.evaluation.complexity.timing import describe_device
    from hsrblocks.evaluation.reports import render_markdown, render_terminal

    group_names = groups or list(BENCHMARK_GROUPS)
    for group_name in group_names:
        if group_name not in BENCHMARK_GROUPS:
            raise make_unknown_name_error("group", group_name, BENCHMARK_GROUPS)
    resolved_device = resolve_device(device)
    if baseline is None:
        baselines = list_available_baselines(resolved_device)
    elif baseline not in BASELINES:
        raise make_unknown_name_error("baseline", baseline, BASELINES, "--peer")
    elif reason := get_unavailable_reason(baseline, resolved_device):
        raise UnavailableError(f"the baseline {baseline} is unavailable: {reason}")
    else:
        baselines = [baseline]

    header = f"{describe_device(resolved_device)}; torch {torch.__version__}."
    if not baselines:
        header += " No baseline is installed; the 'benchmark' extra installs mambapy."
    console.print(f"{header}\n")
    render = render_markdown if markdown else render_terminal
    for group_name in group_names:
        console.print(render([run_benchmark_group(group_name, resolved_device, baselines, seconds)], []))
