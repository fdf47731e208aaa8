"""The site builds in strict mode, documents the whole library, is searchable and makes no external requests."""

import html
import inspect
import json
import re
import tomllib
from pathlib import Path

import pytest
import typer
import yaml

import hsrblocks
from hsrblocks.blocks.registry import BLOCKS
from hsrblocks.cli.app import app
from hsrblocks.evaluation.reports import render_markdown
from hsrblocks.models.spec import read_spec
from hsrblocks.networks import NETWORKS
from hsrblocks.ops.scan import BACKENDS
from hsrblocks.studies.tables import StudyResults

ROOT = Path(__file__).parents[2]
BUILT_IN_BLOCKS = [name for name, entry in BLOCKS.items() if entry.module_class.__module__.startswith("hsrblocks.")]
BUILT_IN_NETWORKS = [name for name, entry in NETWORKS.items() if entry.module_class.__module__.startswith("hsrblocks.")]
SLOT_BLOCKS = [name for name in BUILT_IN_BLOCKS if name not in ("dwt", "iwt")]
EXPECTED_PAGE_BY_QUERY = {
    "dataset": "training",
    "downsampling": "training",
    "PSF": "upscale",
    "fine-tune": "training",
    "batch size": "recipes",
    "low resolution": "training",
    "ground truth": "training",
    "output directory": "training",
    "resume": "training",
    "nodata": "upscale",
    "tiling": "upscale",
    "checkpoint": "checkpoints",
    "learning rate": "recipes",
    "loss": "recipes",
    "GPU": "performance",
    "band axis": "band-axis",
    "skip connection": "drop-in",
    "FLOPs": "counting",
    "install": ".",
}


@pytest.fixture(scope="module")
def spec_key_table(pages):
    """The rows of the table of spec keys, as {"Applies to" cell: {key: (default, meaning)}}."""
    table_html = pages["specs"].split('id="spec-keys"')[1].split("<tbody>")[1]
    table = {}
    for row in re.findall(r"<tr>(.*?)</tr>", table_html, re.DOTALL):
        key, owner, default, meaning = map(strip_tags, re.findall(r"<td>(.*?)</td>", row, re.DOTALL))
        table.setdefault(owner, {})[key] = (yaml.safe_load(default), meaning)
    return table


def strip_tags(markup):
    return html.unescape(re.sub(r"<[^>]+>", "", markup)).strip()


def resolve_spec(directory, values):
    path = directory / "spec.yaml"
    path.write_text(yaml.safe_dump(values))
    return read_spec(path)


def get_documented_defaults(rows):
    return {key: default for key, (default, _) in rows.items()}


def get_resolved_defaults(options, excluded_keys):
    """Return `options` without `excluded_keys`, with each slot reduced to the name of its block."""
    return {
        key: value["type"] if isinstance(value, dict) else value
        for key, value in options.items()
        if key not in excluded_keys
    }


def test_pages_make_no_external_requests(pages):
    for name, page in pages.items():
        assert not re.search(r"<(script|link|img|iframe)[^>]* (src|href)=\"(https?:)?//", page), name


def test_pages_have_no_unrendered_markup(pages):
    for name, page in pages.items():
        assert "arithmatex" not in page, name
        assert "<!-- generated" not in page, name
        assert not [formula for formula in re.findall(r"<math.*?</math>", page) if "\\" in formula], name


@pytest.mark.parametrize("name", BUILT_IN_BLOCKS)
def test_block_page_has_required_sections(pages, name):
    for expected in ['class="diagram"', "<math", "<th>Shape</th>", 'id="example"', "drop-in/#add-a-skip-connection"]:
        assert expected in pages[f"blocks/{name}"]
    assert "no outer skip connection" in pages[f"blocks/{name}"].lower()


@pytest.mark.parametrize("name", BUILT_IN_BLOCKS)
def test_block_page_describes_every_argument(pages, name):
    described_arguments = re.findall(r"<b><code>(\w+)</code></b>", pages[f"blocks/{name}"])
    assert set(inspect.signature(BLOCKS[name].module_class).parameters) <= set(described_arguments)


@pytest.mark.parametrize("name", SLOT_BLOCKS)
def test_block_page_contract_example_names_out_channels(pages, name):
    assert "48 to 96 channels requires <code>out_channels=96</code>" in pages[f"blocks/{name}"]


def test_api_reference_has_every_public_name(pages):
    documented_names = set(re.findall(r'id="(hsrblocks\.[\w.]+)"', "".join(pages.values())))
    public_names = {f"{module.__name__}.{name}" for module in (hsrblocks, hsrblocks.ops) for name in module.__all__}
    assert public_names - documented_names == {"hsrblocks.ops"}


def test_site_lists_every_command_model_and_backend(pages):
    for name in typer.main.get_group(app).commands:
        assert f'<h2 id="{name}">' in pages["commands"]
    for name in hsrblocks.list_models("*_x4"):
        assert f"<code>{name.removesuffix('_x4')}</code>" in pages["zoo"]
    for name in BACKENDS:
        assert f"<td><code>{name}</code></td>" in pages["scan"]


def test_spec_key_table_gives_every_key_a_meaning(spec_key_table):
    assert spec_key_table.keys() == {"Every spec", "subspace", *BUILT_IN_NETWORKS, *SLOT_BLOCKS}
    undocumented_keys = [
        f"{owner}.{key}" for owner, rows in spec_key_table.items() for key, (_, meaning) in rows.items() if not meaning
    ]
    assert undocumented_keys == []


@pytest.mark.parametrize("name", BUILT_IN_NETWORKS)
def test_spec_key_table_matches_resolved_network(spec_key_table, tmp_path, name):
    spec = resolve_spec(tmp_path, {"type": name})
    common_defaults = get_documented_defaults(spec_key_table["Every spec"])
    assert get_documented_defaults(spec_key_table[name]) == get_resolved_defaults(spec, common_defaults)
    assert get_documented_defaults(spec_key_table["subspace"]) == spec["subspace"]
    for key in ("scale", "in_chans", "data_range"):
        assert common_defaults[key] == spec[key]


@pytest.mark.parametrize("name", SLOT_BLOCKS)
def test_spec_key_table_matches_resolved_block(spec_key_table, tmp_path, name):
    options = resolve_spec(tmp_path, {"type": "coarse_grid", "block": name})["block"]
    assert get_documented_defaults(spec_key_table[name]) == get_resolved_defaults(options, ["type"])


@pytest.mark.parametrize(("query", "expected_page"), EXPECTED_PAGE_BY_QUERY.items())
def test_search_index_has_best_heading_on_expected_page(site_directory, query, expected_page):
    """Approximate the browser's ranking: headings outweigh body text, and a shorter heading ranks higher."""
    index = json.loads((site_directory / "search/search_index.json").read_text("utf-8"))
    separator = re.compile(index["config"]["separator"])
    terms = separator.split(query.lower())
    matches = []
    for section in index["docs"]:
        words = separator.split(strip_tags(section["title"]).lower())
        if all(any(word.startswith(term) for word in words) for term in terms):
            page = section["location"].split("#")[0].rstrip("/") or "."
            matches.append((len(words), page))
    assert matches, f"no heading contains {query!r}"
    _, actual_page = min(matches)
    assert actual_page == expected_page


def test_stripe_figure_changes_row_every_four_pixels(pages):
    figure = pages["blocks/stripe_vssm"].split('aria-label="The stripe order"')[1].split("</svg>")[0]
    assert re.findall(r'class="(step|jump)"', figure) == (["step", "step", "step", "jump"] * 24)[:-1]


def test_study_tables_match_results_file():
    results = StudyResults.read(ROOT / "docs/assets/study/results.json")
    assert len(results.runs) == 19
    assert render_markdown(*results.make_report()) in (ROOT / "docs/study.md").read_text("utf-8")


def test_changelog_and_citation_have_current_version(pages):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    assert f"## {version}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text("utf-8"))["version"] == version
    assert f">{version}<" in pages["changelog"]
    assert f"version = {{{version}}}" in strip_tags(pages["citation"])
    assert "author = {Li, Baisong and Wang, Xingwang and Xu, Haixiao}" in strip_tags(pages["citation"])
