"""The code blocks in the README and the manual run as written."""

import re
import shlex
from pathlib import Path
from unittest import mock

import pytest
import typer

from hsrblocks.blocks.registry import BLOCKS
from hsrblocks.cli.app import app
from hsrblocks.networks import NETWORKS

ROOT = Path(__file__).parents[2]
PAGE_PATHS = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE_BLOCK_PATTERN = re.compile(
    r'^```(?P<language>\w+)(?: title="(?P<title>.+?)")?\n(?P<code>(?s:.*?))^```$', re.MULTILINE
)
COMMAND_PATTERN = re.compile(r"^(?:\$ )?(?:\w+=\S+ )*hsrblocks (\w.*)", re.MULTILINE)
SHELL_LANGUAGES = ("sh", "bash", "console")
OPTIONAL_DEPENDENCIES = {"export.md": "onnxruntime", "training.md": "lightning"}


def find_code_blocks(page_path, *languages):
    matches = CODE_BLOCK_PATTERN.finditer(page_path.read_text("utf-8"))
    return [match for match in matches if match["language"] in languages]


def parametrize_pages(*languages):
    """Parametrize a test over the pages that have a code block in one of `languages`."""
    paths = [path for path in PAGE_PATHS if find_code_blocks(path, *languages)]
    return pytest.mark.parametrize("page_path", paths, ids=[path.relative_to(ROOT).as_posix() for path in paths])


@parametrize_pages("python")
def test_python_examples_run(page_path, tmp_path, monkeypatch):
    if page_path.name in OPTIONAL_DEPENDENCIES:
        pytest.importorskip(OPTIONAL_DEPENDENCIES[page_path.name])
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    with mock.patch.dict(BLOCKS), mock.patch.dict(NETWORKS):  # undo the page's registrations afterwards
        for block in find_code_blocks(page_path, "python", "yaml", "json"):
            if block["language"] == "python":
                # Leading newlines make the line numbers in a traceback match the page.
                line_offset = block.string.count("\n", 0, block.start("code"))
                exec(compile("\n" * line_offset + block["code"], str(page_path), "exec"), namespace)
            elif block["title"]:
                Path(block["title"]).write_text(block["code"], "utf-8")


@parametrize_pages(*SHELL_LANGUAGES)
def test_command_lines_parse(page_path):
    commands = typer.main.get_group(app).commands
    for block in find_code_blocks(page_path, *SHELL_LANGUAGES):
        for line in COMMAND_PATTERN.findall(block["code"].replace("\\\n", "")):
            command_line = re.split(r" [>|&]", line)[0]  # drop redirections, pipes and chained commands
            name, *arguments = shlex.split(command_line, comments=True)
            assert name in commands, line
            commands[name].make_context(name, [argument for argument in arguments if argument != "--help"])
