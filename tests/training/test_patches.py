import numpy as np
import pytest
import torch

from hsrblocks.errors import InputError
from hsrblocks.training.patches import PatchOptions
from hsrblocks.training.source import Setting
from tests.training.support import make_scene, save_cube


def build_dataset(path, scale=4, seed=0, processes=1, **options):
    return PatchOptions(**options).build(Setting([path], scale, torch.device("cpu"), seed, processes))


def test_batch_depends_only_on_seed_step_and_rank(cube):
    options = {"patch": 16, "processes": 2, "degradation": {"snr": 30}}
    dataset = build_dataset(cube, **options)
    other_batches = [dataset.batch(900, 1), dataset.batch(5, 0), build_dataset(cube, seed=1, **options).batch(5, 1)]
    low_res, target, _ = build_dataset(cube, **options).batch(5, 1)
    torch.testing.assert_close(dataset.batch(5, 1)[:2], (low_res, target), rtol=0, atol=0)
    assert not any(torch.equal(other_target, target) for _, other_target, _ in other_batches)


def test_epoch_visits_each_patch_once_across_processes(tmp_path):
    path = save_cube(tmp_path / "coordinates.npy", np.indices((64, 40)).transpose(1, 2, 0))
    dataset = build_dataset(path, processes=2, patch=16, stride=16, batch=2, augment=False)
    assert dataset.splits["training"][0].region == (0, 0, 40, 40)
    assert dataset.steps_per_epoch == 3
    batches = [dataset.batch(step, rank) for step in range(3) for rank in range(2)]
    origins = torch.cat([target[:, :, 0, 0] for _, target, _ in batches]).tolist()
    expected = [[top, left] for top in (0, 16, 24) for left in (0, 16, 24)]
    assert sorted(origins[: len(expected)]) == expected


def test_augmentation_gives_eight_orientations_and_precedes_degradation(cube):
    decimation = {"type": "gaussian", "sigma": 0.05, "phase": "corner"}
    low_res, target, _ = build_dataset(cube, patch=40, batch=64, degradation=decimation).batch(0, 0)
    assert len(target.unique(dim=0)) == 8
    assert torch.equal(low_res, target[..., ::4, ::4])


@pytest.mark.parametrize(
    ("scale", "scene_size", "patch_size"), [(2, 200, 64), (4, 200, 64), (8, 200, 128), (4, 50, 36)]
)
def test_default_patch_size_is_published_size_or_largest_that_fits(tmp_path, scale, scene_size, patch_size):
    path = save_cube(tmp_path / "a.npy", make_scene(0, scene_size, scene_size))
    low_res, target, _ = build_dataset(path, scale).batch(0, 0)
    assert target.shape == (8, 5, patch_size, patch_size)
    assert low_res.shape == (8, 5, patch_size // scale, patch_size // scale)


def test_patches_avoid_nodata_and_zero_all_nodata_bands(tmp_path):
    scene = make_scene(rows=120)
    scene[:30] = np.nan
    scene[..., 2] = np.nan
    scene[50, 20, 0] = np.inf
    dataset = build_dataset(save_cube(tmp_path / "nodata.npy", scene), patch=16, batch=64)
    low_res, target, _ = dataset.batch(0, 0)
    _, tops, _ = dataset.patch_origins.T
    assert tops.min() == 30
    assert low_res.isfinite().all()
    assert (target[:, 2] == 0).all()
    assert 200 <= target[:, [0, 1, 3, 4]].min() <= target.max() <= dataset.data_range <= 4000


@pytest.mark.parametrize(
    ("patch_size", "message"),
    [(18, r"data\.patch: expected a multiple of the scale 4, got 18"), (48, "no 48 x 48 patch.*40 x 40")],
)
def test_dataset_raises_on_invalid_patch_size(cube, patch_size, message):
    with pytest.raises(InputError, match=message):
        build_dataset(cube, patch=patch_size)
