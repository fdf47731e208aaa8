from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def site_directory(tmp_path_factory):
    pytest.importorskip("mkdocs")
    from mkdocs.commands.build import build
    from mkdocs.config import load_config

    directory = tmp_path_factory.mktemp("site")
    build(load_config(str(ROOT / "mkdocs.yml"), site_dir=str(directory), strict=True))
    return directory


@pytest.fixture(scope="session")
def pages(site_directory):
    """The HTML of each built page, keyed by its directory relative to the site root."""
    return {
        path.parent.relative_to(site_directory).as_posix(): path.read_text("utf-8")
        for path in site_directory.rglob("index.html")
    }
