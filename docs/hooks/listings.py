"""Markdown generated from the registries, the CLI and the project files, so that it cannot become outdated."""

import html
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import typer
import yaml

from hsrblocks.blocks.registry import BLOCKS
from hsrblocks.cli.app import app
from hsrblocks.models.spec import read_spec
from hsrblocks.models.zoo import get_zoo_models

REPOSITORY_ROOT = Path(__file__).parents[2]
EXAMPLE_SIZES = {"B": 2, "C": 48, "H": 15, "W": 20, "channels": 48, "out_channels": 96}


def render_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def render_blocks() -> str:
    rows = [
        (f"[{entry.module_class.__name__}]({name}.md)", f"`{name}`", f"`{entry.contract}`")
        for name, entry in sorted(BLOCKS.items())
    ]
    return render_table(["Class", "Name", "Contract"], rows)


def render_contract(block_name: str) -> str:
    """Render the input and output shapes of a block, with an example of each."""
    entry = BLOCKS[block_name]
    input_examples, output_examples = entry.contract.compute_shapes(EXAMPLE_SIZES)
    rows = [
        *_make_shape_rows("Input", entry.contract.inputs, input_examples),
        *_make_shape_rows("Output", entry.contract.outputs, output_examples),
    ]
    table = render_table(["Tensor", "Shape", "Example"], rows)
    if "out_channels" not in entry.contract.argument_names:
        return table
    channels = EXAMPLE_SIZES["channels"]
    out_channels = EXAMPLE_SIZES["out_channels"]
    return (
        f"{table}\n\nGoing from {channels} to {out_channels} channels requires `out_channels={out_channels}`, as in "
        f"`{entry.module_class.__name__}({channels}, out_channels={out_channels})`. "
        "With the default, `out_channels=None`, "
        f"the output has {channels} channels, like the input."
    )


def render_zoo() -> str:
    models = get_zoo_models().values()
    rows = []
    for spec_path in _list_spec_paths():
        scales = [f"x{model.scale}" for model in models if model.spec_path == spec_path and model.checkpoint_path]
        description = html.escape(read_spec(spec_path)["description"])
        rows.append((f"`{spec_path.stem}`<br>{description}", " ".join(scales)))
    return render_table(["Spec", "Weights"], rows)


def render_specs() -> str:
    """Render each bundled spec file as a collapsible code block."""
    return "\n".join(
        f'??? abstract "{path.name}"\n\n' + textwrap.indent(f"```yaml\n{path.read_text('utf-8')}```\n", "    ")
        for path in _list_spec_paths()
    )


def render_commands() -> str:
    sections = []
    for name, command in sorted(typer.main.get_group(app).commands.items()):
        context = typer.Context(command)
        usage = " ".join(["hsrblocks", name, *command.collect_usage_pieces(context)])
        help_records = filter(None, (parameter.get_help_record(context) for parameter in command.params))
        rows = [(f"`{flags}`", _escape_markdown(help_text)) for flags, help_text in help_records]
        sections += [f"## {name}", command.help, f"```text\n{usage}\n```", render_table(["Argument", "Meaning"], rows)]
    return "\n\n".join(sections)


def read_changelog() -> str:
    return (REPOSITORY_ROOT / "CHANGELOG.md").read_text("utf-8")


def render_citation() -> str:
    """Render CITATION.cff as BibTeX entries for the paper and for the software."""
    software = yaml.safe_load((REPOSITORY_ROOT / "CITATION.cff").read_text("utf-8"))
    (paper,) = software["references"]
    paper_entry = _render_bibtex_entry("article", "hsrmamba", paper, ["journal", "year", "url"])
    software_entry = _render_bibtex_entry("misc", "hsrblocks", software, ["version"])
    return f"```bibtex\n{paper_entry}\n\n{software_entry}\n```"


def _render_bibtex_entry(entry_type: str, key: str, work: Mapping, field_names: Sequence[str]) -> str:
    # Extra braces keep BibTeX from splitting an organization's name or changing the case of a title.
    authors = [
        f"{{{author['name']}}}" if "name" in author else f"{author['family-names']}, {author['given-names']}"
        for author in work["authors"]
    ]
    fields = {"title": f"{{{work['title']}}}", "author": " and ".join(authors)}
    fields |= {name: work[name] for name in field_names}
    body = "".join(f"  {name} = {{{value}}},\n" for name, value in fields.items())
    return f"@{entry_type}{{{key},\n{body}}}"


def _make_shape_rows(label: str, shapes: Sequence, examples: Sequence) -> list[tuple[str, str, str]]:
    rows = []
    for number, (shape, example) in enumerate(zip(shapes, examples, strict=True), 1):
        axes = ", ".join(axis.text for axis in shape)
        rows.append((f"{label} {number}" if len(shapes) > 1 else label, f"`({axes})`", str(example)))
    return rows


def _list_spec_paths() -> list[Path]:
    return list(dict.fromkeys(model.spec_path for model in get_zoo_models().values()))


def _escape_markdown(text: str) -> str:
    return html.escape(text).replace("[", r"\[").replace("*", r"\*").replace("|", r"\|")
