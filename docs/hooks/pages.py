"""MkDocs hook: expand `generated:` comments, and render diagrams and TeX as markup that needs no JavaScript."""

import html
import re
from typing import Any

import diagrams
import listings
import scan_orders
import spec_keys
from latex2mathml.converter import convert

GENERATORS = {
    "blocks": listings.render_blocks,
    "changelog": listings.read_changelog,
    "citation": listings.render_citation,
    "commands": listings.render_commands,
    "contract": listings.render_contract,
    "scan_orders": scan_orders.render_scan_orders,
    "spec_keys": spec_keys.render_spec_keys,
    "specs": listings.render_specs,
    "zoo": listings.render_zoo,
}
GENERATED_PATTERN = re.compile(r"^<!-- generated: (?P<name>\w+)(?P<arguments>.*?)-->$", re.MULTILINE)
DIAGRAM_PATTERN = re.compile(r"^```diagram\n(?P<source>.*?)^```$", re.MULTILINE | re.DOTALL)
TEX_PATTERN = re.compile(r'<(?P<tag>span|div) class="arithmatex">\\[(\[](?P<tex>.*?)\\[)\]]</(?P=tag)>', re.DOTALL)


def on_page_markdown(markdown: str, **_: Any) -> str:
    markdown = GENERATED_PATTERN.sub(_run_generator, markdown)
    return DIAGRAM_PATTERN.sub(lambda match: diagrams.render_diagram(match["source"]), markdown)


def on_page_content(content: str, **_: Any) -> str:
    return TEX_PATTERN.sub(_render_mathml, content)


def _run_generator(match: re.Match[str]) -> str:
    return GENERATORS[match["name"]](*match["arguments"].split())


def _render_mathml(match: re.Match[str]) -> str:
    tag = match["tag"]
    mathml = convert(html.unescape(match["tex"]), display="block" if tag == "div" else "inline")
    return f'<{tag} class="math">{mathml}</{tag}>'
