"""The `hsrblocks info` command."""

import platform
from importlib import metadata
from typing import Annotated

import typer
import yaml
from rich import box
from rich.table import Column, Table

from hsrblocks.cli.app import app, console
from hsrblocks.errors import InputError
from hsrblocks.evaluation.complexity import Cost, count, describe_device
from hsrblocks.evaluation.complexity.resolution import ResolvedModule, resolve_module
from hsrblocks.networks import Network
from hsrblocks.ops.devices import resolve_device
from hsrblocks.ops.scan import get_default_backend

REPORTED_PACKAGES = ("hsrblocks", "torch", "timm", "numpy", "numba", "triton", "mamba-ssm")


@app.command("info")
def print_info(
    name: Annotated[
        str | None, typer.Argument(help="A zoo model name, a block name, or the path of a YAML spec or a checkpoint.")
    ] = None,
    in_chans: Annotated[
        int | None,
        typer.Option(
            "--in-chans", min=1, max=8192, help="Build the model or block directly on this many bands or channels."
        ),
    ] = None,
    size: Annotated[
        int, typer.Option("--size", min=1, max=256, help="Input height and width for counting MACs, in pixels.")
    ] = 16,
    depth: Annotated[int, typer.Option("--depth", min=0, help="Number of submodule levels to list.")] = 2,
) -> None:
    """Show the parameters and MACs of a model, block, spec or checkpoint. Without NAME, describe the installation."""
    if name is None:
        if in_chans is not None:
            raise InputError("--in-chans requires NAME: a model, block, spec or checkpoint")
        _print_fields(_describe_installation())
        return
    resolved = resolve_module(name, in_chans, size)
    cost = count(resolved.module, *resolved.input_shapes)
    _print_fields({"Name": name} | _describe_module(resolved) | _describe_cost(resolved, cost))
    if submodule_costs := list(cost.breakdown(depth)):
        console.print(_make_breakdown_table(submodule_costs, cost.macs), soft_wrap=False)


def _print_fields(fields: dict[str, str]) -> None:
    """Print labels and values in two columns, indenting the continuation lines of multiline values."""
    label_width = max(map(len, fields)) + 2
    for label, text in fields.items():
        console.print(label.ljust(label_width) + text.strip().replace("\n", "\n" + " " * label_width))


def _describe_installation() -> dict[str, str]:
    fields = {"Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}"}
    for package in REPORTED_PACKAGES:
        try:
            fields[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            fields[package] = "not installed"
    device = resolve_device()
    fields["Device"] = f"{device} ({describe_device(device)})"
    fields["Scan backend"] = get_default_backend(device)
    return fields


def _describe_module(resolved: ResolvedModule) -> dict[str, str]:
    fields = {"Description": resolved.description or "none", "Contract": str(resolved.contract)}
    if isinstance(resolved.module, Network):
        fields["Bands"] = str(resolved.module.in_chans or "any")
        fields["Scale"] = f"x{resolved.module.scale}"
        fields["Weights"] = "untrained" if resolved.provenance is None else "loaded"
    if resolved.provenance:
        fields["Provenance"] = yaml.safe_dump(resolved.provenance, sort_keys=False, allow_unicode=True)
    elif resolved.provenance is not None:
        fields["Provenance"] = "not recorded"
    return fields


def _describe_cost(resolved: ResolvedModule, cost: Cost) -> dict[str, str]:
    device = resolve_device()
    lines_by_kind = "".join(f"\n  {kind:<12} {macs:>14,}" for kind, macs in cost.macs_by_kind.items())
    return {
        "Scan backend": f"{get_default_backend(device)} on {device}" if "scan" in cost.macs_by_kind else "no scan",
        "Input": ", ".join(" x ".join(map(str, shape)) for shape in resolved.input_shapes),
        "Parameters": f"{cost.parameters:,}",
        "MACs": f"{cost.macs:,}{lines_by_kind}",
        "Paper convention": f"{cost.paper_parameters:,} parameters, {cost.paper_macs:,} MACs",
    }


def _make_breakdown_table(submodule_costs: list[tuple[str, Cost]], total_macs: int) -> Table:
    numeric_columns = [Column(title, justify="right", no_wrap=True) for title in ("Parameters", "MACs", "% of MACs")]
    table = Table(Column("Module", overflow="fold"), *numeric_columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for name, cost in submodule_costs:
        indent = "  " * name.count(".")
        mac_fraction = cost.macs / max(total_macs, 1)
        table.add_row(indent + name, f"{cost.parameters:,}", f"{cost.macs:,}", f"{mac_fraction:.1%}")
    return table
