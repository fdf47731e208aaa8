"""The model zoo: every bundled spec at every scale factor, with its pretrained weights if it has any."""

from pathlib import Path
from typing import NamedTuple

from hsrblocks.paths import ZOO_DIRECTORY

ZOO_SCALES = (2, 4, 8)


class ZooModel(NamedTuple):
    """The spec path, the scale factor and the path of the pretrained checkpoint, if any, of one zoo model."""

    spec_path: Path
    scale: int
    checkpoint_path: Path | None


def get_zoo_specs() -> dict[str, Path]:
    """Return the paths of the bundled specs, keyed by name without a scale, such as `hsrmamba`."""
    return {path.stem: path for path in sorted(ZOO_DIRECTORY.glob("*.yaml"))}


def get_zoo_models() -> dict[str, ZooModel]:
    """Return the zoo models, keyed by name with a scale, such as `hsrmamba_x4`."""
    checkpoint_paths = {path.stem: path for path in ZOO_DIRECTORY.glob("weights/*.safetensors")}
    models = {}
    for spec_name, spec_path in get_zoo_specs().items():
        for scale in ZOO_SCALES:
            name = f"{spec_name}_x{scale}"
            models[name] = ZooModel(spec_path, scale, checkpoint_paths.get(name))
    return models
