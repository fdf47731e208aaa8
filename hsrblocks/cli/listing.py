"""The `hsrblocks list` command."""

from fnmatch import fnmatch
from typing import Annotated

import typer
from rich.table import Column, Table

from hsrblocks.blocks.registry import BLOCKS
from hsrblocks.cli.app import app, console
from hsrblocks.errors import make_unknown_name_error
from hsrblocks.models import list_models
from hsrblocks.models.spec import read_spec
from hsrblocks.models.zoo import get_zoo_models
from hsrblocks.ops.devices import resolve_device
from hsrblocks.ops.scan import BACKENDS, get_default_backend, get_unavailable_reason


@app.command("list")
def print_listing(
    pattern: Annotated[str, typer.Argument(help="A wildcard filter on the names, such as '*_x4'.")] = "*",
) -> None:
    """List the zoo models, the blocks and the scan backends."""
    tables = [_make_model_table(pattern), _make_block_table(pattern), _make_backend_table(pattern)]
    nonempty_tables = [table for table in tables if table.row_count]
    if not nonempty_tables:
        raise make_unknown_name_error("model or block", pattern, [*list_models(), *BLOCKS])
    for table in nonempty_tables:
        console.print(table, soft_wrap=False)


def _make_model_table(pattern: str) -> Table:
    """Create a table with one row per spec, covering all of its matching scales."""
    table = Table(Column("Model", no_wrap=True), "Scales", "Weights", "Description")
    zoo_models = get_zoo_models()
    matching_models = [zoo_models[name] for name in list_models(pattern)]
    for spec_path in dict.fromkeys(model.spec_path for model in matching_models):
        variants = [model for model in matching_models if model.spec_path == spec_path]
        scales = " ".join(f"x{model.scale}" for model in variants)
        pretrained_scales = " ".join(f"x{model.scale}" for model in variants if model.checkpoint_path)
        table.add_row(f"{spec_path.stem}_x*", scales, pretrained_scales, read_spec(spec_path)["description"])
    return table


def _make_block_table(pattern: str) -> Table:
    table = Table("Block", "Class", "Shapes")
    for name, entry in sorted(BLOCKS.items()):
        if fnmatch(name, pattern):
            table.add_row(name, entry.module_class.__name__, str(entry.contract))
    return table


def _make_backend_table(pattern: str) -> Table:
    device = resolve_device()
    table = Table("Scan backend", f"Status on {device}")
    for name in BACKENDS:
        if not fnmatch(name, pattern):
            continue
        if name == get_default_backend(device):
            table.add_row(name, "in use")
        else:
            table.add_row(name, get_unavailable_reason(name, device) or "available")
    return table
