"""Discovery of cubes in the data paths, and the three benchmark scenes of the HSRMamba paper with their splits."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from hsrblocks.data.formats import READABLE_FORMATS
from hsrblocks.data.formats.envi.paths import find_tiff_header
from hsrblocks.data.reading import open_cube
from hsrblocks.errors import InputError, make_unknown_name_error

TIFF_SUFFIXES = (".tif", ".tiff")
LABEL_FILE_KEYWORDS = ("_gt", "ground_truth")  # classification maps, which are distributed with the scenes


class Region(NamedTuple):
    """A rectangle in pixel coordinates."""

    top: int
    left: int
    rows: int
    columns: int

    def to_slices(self) -> tuple[slice, slice]:
        """Return the row slice and the column slice."""
        return slice(self.top, self.top + self.rows), slice(self.left, self.left + self.columns)

    def overlaps(self, other: "Region") -> bool:
        """Return whether the two regions have a pixel in common."""
        slice_pairs = zip(self.to_slices(), other.to_slices(), strict=True)
        return all(first.start < second.stop and second.start < first.stop for first, second in slice_pairs)


class PaperScene(NamedTuple):
    """A benchmark scene from section III-A of the paper.

    Attributes:
        title: Display name.
        file: Name of the published file.
        keywords: Lowercase substrings, one of which is expected in the file name of any copy.
        shape: Shape (H, W, C) of the cube.
        publisher: Where to download the file.
        training: Training region, including the strip that is held out for validation.
        test: Test regions.
    """

    title: str
    file: str
    keywords: tuple[str, ...]
    shape: tuple[int, int, int]
    publisher: str
    training: Region
    test: tuple[Region, ...]

    def matches_file_name(self, path: Path) -> bool:
        """Return whether the name of `path` contains one of `keywords`."""
        return any(keyword in path.name.lower() for keyword in self.keywords)


PAPER_SCENES = {
    "paviau": PaperScene(
        title="PaviaU",
        file="PaviaU.mat",
        keywords=("paviau", "pavia_u"),
        shape=(610, 340, 103),
        publisher="https://www.ehu.eus/ccwintco/index.php/Hyperspectral_Remote_Sensing_Scenes",
        training=Region(340, 0, 270, 340),
        test=(Region(0, 0, 340, 340),),
    ),
    "chikusei": PaperScene(
        title="Chikusei",
        file="HyperspecVNIR_Chikusei_20140729.mat",
        keywords=("chikusei",),
        shape=(2517, 2335, 128),
        publisher="https://naotoyokoya.com/Download.html",
        training=Region(0, 0, 1000, 2000),
        test=tuple(Region(top, left, 680, 680) for top in (1000, 1680) for left in (0, 680, 1360)),
    ),
    "houston": PaperScene(
        title="Houston",
        file="2013_IEEE_GRSS_DF_Contest_CASI.tif",
        keywords=("houston", "casi"),
        shape=(349, 1905, 144),
        publisher="the 2013 IEEE GRSS Data Fusion Contest, https://hyperspectral.ee.uh.edu/?page_id=459",
        training=Region(0, 349, 349, 1556),
        test=(Region(0, 0, 349, 349),),
    ),
}


def find_cubes(paths: Iterable[Path]) -> list[Path]:
    """Return the cubes at `paths`, without duplicates.

    A directory is expanded to the cubes that it contains, unless it is itself a cube with one image per band.
    """
    cube_paths = [cube_path for path in paths for cube_path in _expand_path(path)]
    if not cube_paths:
        raise InputError("data: expected at least one cube or directory of cubes, got none (CLI: --data)")
    return list({cube_path.resolve(): cube_path for cube_path in cube_paths}.values())


def select_cubes(cube_paths: Sequence[Path], names: Iterable[str], key_path: str) -> list[Path]:
    """Return the paths whose name or stem is in `names`. The error for an unknown name is prefixed with `key_path`."""
    selected = []
    for name in names:
        matches = [path for path in cube_paths if name in (path.name, path.stem)]
        if not matches:
            raise make_unknown_name_error("cube", name, [path.stem for path in cube_paths], key_path)
        selected += matches
    return list(dict.fromkeys(selected))


def identify_paper_scene(path: Path, shape: Sequence[int]) -> str | None:
    """Return the key of the scene in `PAPER_SCENES` that matches the file name and `shape`, if any."""
    for name, scene in PAPER_SCENES.items():
        if tuple(shape) == scene.shape and scene.matches_file_name(path):
            return name
    return None


def find_paper_scene(name: str, paths: Sequence[Path]) -> Path:
    """Return the file of `PAPER_SCENES[name]`.

    If `paths` is a single file, that file is returned. Otherwise `paths` are searched recursively, first for the
    published file name and then for the scene's keywords.
    """
    scene = PAPER_SCENES[name]
    if len(paths) == 1 and paths[0].is_file():
        return paths[0]
    candidates = [file for path in paths for file in (sorted(path.rglob("*")) if path.is_dir() else [path])]
    for file in sorted(candidates, key=lambda file: file.name.lower() != scene.file.lower()):
        is_label_file = any(keyword in file.stem.lower() for keyword in LABEL_FILE_KEYWORDS)
        if scene.matches_file_name(file) and _is_cube_file(file) and not is_label_file:
            return file
    searched = ", ".join(map(str, paths)) or "data, which is empty (CLI: --data)"
    raise InputError(f"{scene.file} not found in {searched}. Download {scene.title} from {scene.publisher}")


def _expand_path(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    if not path.is_dir():
        return [path]
    entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    files = [entry for entry in entries if _is_cube_file(entry)]
    if not files:
        subdirectories = [entry for entry in entries if entry.is_dir()]
        if not subdirectories:
            return [path]
        return [cube_path for subdirectory in subdirectories for cube_path in _expand_path(subdirectory)]

    tiff_files = [file for file in files if file.suffix.lower() in TIFF_SUFFIXES]
    if tiff_files == files and _is_single_band(files[0]):
        return [path]
    # The ENVI header of a GeoTIFF is not a second cube.
    sidecar_paths = {find_tiff_header(file) for file in tiff_files}
    return [file for file in files if file not in sidecar_paths]


def _is_cube_file(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in (*READABLE_FORMATS, ".hdr") and not path.name.startswith(".")


def _is_single_band(path: Path) -> bool:
    with open_cube(path) as cube:
        return cube.data.shape[2] == 1
