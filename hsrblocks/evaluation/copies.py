"""Selection of one file per scene, so that a scene that is stored several times is scored once."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from hsrblocks.data.duplicates import find_copies, make_thumbnail
from hsrblocks.data.splits import ReadOptions
from hsrblocks.evaluation.held_out import match_training_data
from hsrblocks.networks import Network


def find_redundant_cubes(
    cube_paths: Sequence[Path], read_options: ReadOptions, models: Sequence[Network]
) -> dict[Path, Path]:
    """Map each cube that should not be scored to a preferred copy of the same scene with the same band count.

    A copy that one of `models` was trained on is preferred, because only its held-out regions are known. Otherwise
    the copy with the most pixels is, and then the first one.
    """
    if len(cube_paths) < 2:
        return {}
    shape_by_path = {path: read_options.identify_scene(path)[1] for path in cube_paths}
    paths_by_band_count = defaultdict(list)
    for path, shape in shape_by_path.items():
        paths_by_band_count[shape[2]].append(path)
    pairs: list[tuple[Path, Path]] = []
    for paths in paths_by_band_count.values():
        if len(paths) > 1:
            pairs += find_copies([make_thumbnail(path, read_options.read(path)[0].values) for path in paths])

    priority_by_path = {}
    for path in {path for pair in pairs for path in pair}:
        shape = shape_by_path[path]
        is_training_data = bool(match_training_data(path, shape, read_options, models).used_regions)
        priority_by_path[path] = (is_training_data, math.prod(shape), -cube_paths.index(path))
    preferred_by_path: dict[Path, Path] = {}
    for pair in pairs:
        redundant, preferred = sorted(pair, key=priority_by_path.__getitem__)
        preferred_by_path[redundant] = max(
            preferred, preferred_by_path.get(redundant, preferred), key=priority_by_path.__getitem__
        )
    return preferred_by_path
