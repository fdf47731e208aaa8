"""The examples in docstrings run as written, each in an empty namespace and an empty directory."""

import doctest
import importlib
from pathlib import Path
from unittest import mock

import pytest

from hsrblocks.blocks.registry import BLOCKS
from hsrblocks.networks import NETWORKS

ROOT = Path(__file__).parents[2]
MODULE_NAMES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((ROOT / "hsrblocks").rglob("*.py"))
    if ">>>" in path.read_text("utf-8")
]


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_docstring_examples_run(module_name, tmp_path_factory, monkeypatch):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for test in doctest.DocTestFinder().find(importlib.import_module(module_name), globs={"__name__": "example"}):
        monkeypatch.chdir(tmp_path_factory.mktemp("example"))
        with mock.patch.dict(BLOCKS), mock.patch.dict(NETWORKS):
            runner.run(test)
    assert runner.tries > 0
    assert runner.failures == 0
