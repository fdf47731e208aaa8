"""Pairing of an ENVI header with its data file."""

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from hsrblocks.data.formats.envi.header import has_envi_signature, read_header
from hsrblocks.errors import InputError

DATA_SUFFIXES = ("", ".img", ".dat", ".raw", ".bsq", ".bil", ".bip", ".bin", ".envi")
SUFFIXES = (".hdr", *DATA_SUFFIXES)
TIFF_SUFFIXES = (".tif", ".tiff")
NON_DATA_SUFFIXES = (
    *(".hdr", ".sta", ".enp", ".xml", ".txt", ".json", ".csv", ".log", ".prj", ".tfw"),  # metadata
    *(*TIFF_SUFFIXES, ".mat", ".npy", ".npz", ".h5", ".nc", ".png", ".jpg", ".bmp"),  # other formats
)


def find_input_paths(path: Path) -> tuple[Path, Path]:
    """Return the paths of an existing data file and its header, given either one. The data file can be a TIFF."""
    if path.suffix.lower() != ".hdr":
        if header_path := _find_header(path):
            return path, header_path
        raise InputError(
            f"no ENVI header {path.with_suffix('.hdr').name} found, and the suffix is not .tif, .mat, .npy, .npz, "
            ".h5 or .nc"
        )
    data_paths = _find_described_files(path)
    if not data_paths:
        raise InputError(f"the data file is missing; expected a file such as {path.stem} or {path.stem}.img")
    return _get_only_data_path(data_paths), path


def get_output_paths(path: Path) -> tuple[Path, Path]:
    """Return the paths of the data file and the header to write, given either one. An existing partner is reused."""
    if path.suffix.lower() != ".hdr":
        return path, _find_header(path) or path.with_suffix(".hdr")
    if path.exists() and (data_paths := _find_raw_files(path)):
        return _get_only_data_path(data_paths), path
    inner_suffix = Path(path.stem).suffix.lower()  # ".dat" in "scene.dat.hdr"
    return path.with_suffix("" if inner_suffix and inner_suffix in DATA_SUFFIXES else ".img"), path


def check_output_pair(data_path: Path, header_path: Path) -> None:
    """Raise an `InputError` if writing `header_path` for `data_path` would replace or obscure another file's header."""
    # Even with a new header, a file without a suffix would take precedence over `data_path`.
    other_paths = _find_described_files(header_path) if header_path.exists() else _find_siblings(header_path, [""])
    if other_paths and not (data_path.exists() and any(map(data_path.samefile, other_paths))):
        raise InputError(f"{header_path} is the header path of {other_paths[0].name}; choose another output name")


def find_tiff_header(tiff_path: Path) -> Path | None:
    """Return the ENVI header of a TIFF: one with its name that has `file type = TIFF` or describes no raw file."""
    header_path = _find_header(tiff_path)
    if header_path and has_envi_signature(header_path) and not _find_raw_data(header_path, has_tiff=True):
        return header_path
    return None


def is_tiff_header(header_path: Path) -> bool:
    """Return whether the header is explicitly a TIFF's, by a name such as `scene.tif.hdr` or by `file type = TIFF`."""
    if Path(header_path.stem).suffix.lower() in TIFF_SUFFIXES:
        return True
    try:
        return "tiff" in read_header(header_path).get("file type", "").lower()
    except InputError:  # the reader of the file that the header describes reports this
        return False


def _get_only_data_path(data_paths: list[Path]) -> Path:
    if len(data_paths) > 1:
        names = " or ".join(data_path.name for data_path in data_paths)
        raise InputError(f"the header could belong to {names}; pass the path of the data file")
    return data_paths[0]


def _find_header(data_path: Path) -> Path | None:
    for stem in (data_path.name, data_path.stem):
        for suffix in (".hdr", ".HDR"):
            if (header_path := data_path.with_name(stem + suffix)).is_file():
                return header_path
    return None


def _find_described_files(header_path: Path) -> list[Path]:
    """Return the raw files, or else the TIFFs, that the existing `header_path` could describe."""
    if Path(header_path.stem).suffix.lower() in TIFF_SUFFIXES:  # "scene.tif.hdr"
        return _find_siblings(header_path, [""])
    tiff_paths = _find_siblings(header_path, TIFF_SUFFIXES)
    return _find_raw_data(header_path, has_tiff=bool(tiff_paths)) or tiff_paths


def _find_raw_data(header_path: Path, has_tiff: bool) -> list[Path]:
    """Return the raw files of any suffix that `header_path` could describe. `has_tiff`: whether a TIFF has its name."""
    if has_tiff and is_tiff_header(header_path):
        return []
    if raw_paths := _find_raw_files(header_path):
        return raw_paths
    directory = header_path.parent.absolute()
    if not has_tiff and len(_list_suffixes(directory, directory.stat().st_mtime_ns).get(header_path.stem, ())) < 2:
        _list_suffixes.cache_clear()  # the timestamp is too coarse to show a file that was just created
    suffixes = _list_suffixes(directory, directory.stat().st_mtime_ns).get(header_path.stem, [])
    return _find_siblings(header_path, [suffix for suffix in suffixes if suffix.lower() not in NON_DATA_SUFFIXES])


def _find_raw_files(header_path: Path) -> list[Path]:
    """Return the files with a suffix in `DATA_SUFFIXES` that `header_path` could describe."""
    return _find_siblings(header_path, [""]) or _find_siblings(header_path, DATA_SUFFIXES)


def _find_siblings(header_path: Path, suffixes: Iterable[str]) -> list[Path]:
    """Return the files with the stem of `header_path` and one of `suffixes`, except those with their own header."""
    siblings = set()
    for suffix in suffixes:
        candidates = (header_path.with_name(header_path.stem + spelling) for spelling in (suffix, suffix.upper()))
        sibling = next(filter(Path.is_file, candidates), None)
        if sibling and not (suffix and Path(f"{sibling}.hdr").exists()):
            siblings.add(sibling)
    return sorted(siblings)


@lru_cache(maxsize=16)
def _list_suffixes(directory: Path, modification_time_ns: int) -> dict[str, list[str]]:
    """Return the suffixes in `directory` by stem. Without the cache, reading all its headers takes quadratic time."""
    suffixes_by_stem = defaultdict(list)
    for path in directory.iterdir():
        suffixes_by_stem[path.stem].append(path.suffix)
    return dict(suffixes_by_stem)
