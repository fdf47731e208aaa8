"""The dataset interface of the training loop. A recipe's `data.type` selects the implementation."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsrblocks.config.validation import Options
from hsrblocks.data.degradation import Degradation
from hsrblocks.data.samples import EvaluationSample
from hsrblocks.data.splits import SceneCrop, Split


class Batch(NamedTuple):
    """Inputs and targets for training or validation."""

    low_res: Tensor  # (B, C, H, W)
    target: Tensor  # (B, C, scale * H, scale * W)
    blur_code: Tensor  # (B, 4), or (1, 4) if all samples have one PSF; used only by a blur-conditioned model


class Setting(NamedTuple):
    """The arguments of a dataset that come from the run, not from the recipe's `data` section.

    Args:
        paths: Paths of cubes, or of directories of cubes.
        scale: Super-resolution factor.
        device: Device on which batches are generated.
        seed: Seed of the sample order, the augmentation and the noise.
        processes: Number of data-parallel processes.

    Examples:
        >>> from pathlib import Path
        >>> import torch
        >>> from hsrblocks.training.source import Setting
        >>> Setting([Path("scene.npy")], scale=4, device=torch.device("cpu")).processes
        1
    """

    paths: Sequence[Path]
    scale: int
    device: torch.device
    seed: int = 0
    processes: int = 1


class TrainingDataset:
    """Base class of datasets, which generate LR and HR pairs on the training device.

    Attributes:
        bands: Band count, or None if it varies, which requires a model for any band count.
        data_range: Magnitude of the values. Losses and fixed-band models divide by it.
        steps_per_epoch: Number of steps that visit every sample once, or None if the dataset has no epochs.
        degradation: The degradation of every sample, or None if it varies.
    """

    bands: int | None = None
    data_range: float = 1.0
    steps_per_epoch: int | None = None
    degradation: Degradation | None = None

    def batch(self, step: int, rank: int) -> Batch:
        """Generate one process's training batch.

        The batch depends only on the seed, `step` and `rank`, so resuming a run needs no dataset state.

        Args:
            step: Zero-based index of the training step.
            rank: Global rank of the process.

        Returns:
            The LR input (B, C, H, W), the HR target (B, C, scale * H, scale * W) and the blur code.

        Examples:
            >>> from pathlib import Path
            >>> import numpy as np
            >>> import torch
            >>> from hsrblocks.training.recipe_files import read_recipe
            >>> from hsrblocks.training.source import Setting
            >>> np.save("scene.npy", np.random.default_rng(0).random((64, 48, 6)))
            >>> recipe = read_recipe("hsrmamba_x4", {"data": {"patch": 16}})
            >>> dataset = recipe.data.build(Setting([Path("scene.npy")], 4, torch.device("cpu")))
            >>> batch = dataset.batch(step=0, rank=0)
            >>> batch.low_res.shape, batch.target.shape
            (torch.Size([8, 6, 4, 4]), torch.Size([8, 6, 16, 16]))
        """
        raise NotImplementedError

    def get_validation_batches(self) -> Sequence[Batch]:
        """Return the batches used for checkpoint selection. NaN in a target marks nodata."""
        raise NotImplementedError

    def get_test_samples(self) -> Sequence[EvaluationSample]:
        """Return the samples on which the final checkpoint is evaluated."""
        return []

    def get_crops(self, split: Split) -> Sequence[SceneCrop]:
        """Return the crops of `split`, if the dataset lists them. The test crops match `get_test_samples`."""
        return []

    def describe(self) -> dict[str, Any]:
        """Return a JSON description without local paths, for data.json and the checkpoint's provenance.

        A `degradation` key is also copied to the top level of the provenance.
        """
        raise NotImplementedError


class DatasetOptions(Options):
    """Base class of the `data` section of a recipe."""

    type: str

    def build(self, setting: Setting) -> TrainingDataset:
        """Read the cubes and create the dataset.

        Args:
            setting: The paths, scale, device, seed and process count of the run.

        Returns:
            The dataset that `type` selects.

        Raises:
            InputError: The cubes cannot be read, or cannot be split as the options specify.

        Examples:
            >>> from pathlib import Path
            >>> import numpy as np
            >>> import torch
            >>> from hsrblocks.training.recipe_files import read_recipe
            >>> from hsrblocks.training.source import Setting
            >>> np.save("scene.npy", np.random.default_rng(0).random((64, 48, 6)))
            >>> read_recipe("hsrmamba_x4").data.build(Setting([Path("scene.npy")], 4, torch.device("cpu"))).bands
            6
        """
        raise NotImplementedError


def derive_seed(*keys: int) -> int:
    """Hash `keys` to a 63-bit seed. Different key sequences give statistically independent seeds."""
    return int(np.random.SeedSequence([len(keys), *keys]).generate_state(1, np.uint64)[0] >> 1)
