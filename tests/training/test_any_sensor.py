from typing import get_args

import numpy as np
import pytest
import scipy.ndimage
import torch
import torch.nn.functional as F

from hsrblocks import create_model, list_models
from hsrblocks.data.degradation import Degradation
from hsrblocks.errors import InputError
from hsrblocks.evaluation.comparison import compare_models
from hsrblocks.networks.subspace.conditioning import encode_blur
from hsrblocks.training.any_sensor import degradations
from hsrblocks.training.any_sensor import source as any_sensor
from hsrblocks.training.any_sensor.scenes import SCENE_KINDS
from hsrblocks.training.recipe_files import read_recipe
from hsrblocks.training.source import Setting
from tests.support import compute_relative_error

pytest.importorskip("skimage")

KINDS = ["real", "photograph", "drawn", "mixed", "soft"]
IMAGERY_KINDS = ["aerial", "multispectral", "hyperspectral"]


def build_dataset(directory, validation_exponent=1, **overrides):
    rng = np.random.default_rng(0)
    for name, exponent in {"a": 1, "b": 1, "held_out": validation_exponent}.items():
        np.save(directory / f"{name}.npy", (rng.random((20, 24, 3)) @ rng.random((3, 30))) ** exponent)
    options = {"validation": ["held_out"], "scenes": 6, "sizes": [3, 5], "pixels": 200} | overrides
    return any_sensor.AnySensorOptions(**options).build(Setting([directory], 2, torch.device("cpu")))


def test_scene_kinds_match_recipe_format():
    assert list(SCENE_KINDS) == list(get_args(any_sensor.SceneKind)) == [*KINDS, *IMAGERY_KINDS]


@pytest.mark.parametrize("kind", KINDS)
def test_batch_is_deterministic_and_independent_of_validation_cubes(tmp_path, kind):
    dataset = build_dataset(tmp_path, kinds={kind: 1})
    other = build_dataset(tmp_path, validation_exponent=3, kinds={kind: 1})
    low_res, target, _ = dataset.batch(1, 0)
    assert low_res.shape == (8, 24, 5, 5)
    assert target.shape == (8, 24, 10, 10)
    assert target.std() > 0.1
    _, later_target, _ = other.batch(3, 0)
    assert not torch.equal(later_target, target)
    torch.testing.assert_close(other.batch(1, 0)[:2], (low_res, target), rtol=0, atol=0)
    [(_, validation_target, _)] = dataset.get_validation_batches()
    [(_, other_validation_target, _)] = other.get_validation_batches()
    assert not torch.equal(validation_target, other_validation_target)


def test_batch_low_res_is_center_aligned_downsampling_of_target(tmp_path, monkeypatch):
    monkeypatch.setattr(degradations, "UNKNOWN_PSFS", [Degradation(type="box")])
    monkeypatch.setattr(degradations, "NOISE_PROBABILITY", 0)
    dataset = build_dataset(tmp_path)
    for step in range(4):
        low_res, target, _ = dataset.batch(step, 0)
        assert compute_relative_error(low_res, F.avg_pool2d(target, 2)) < 1e-5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"validation": ["a", "b", "held_out"]}, r"data\.validation: .* selects every cube"),
        ({"kinds": {"real": 0}}, r"data\.kinds: expected at least one weight above 0"),
    ],
)
def test_dataset_raises_without_training_data(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        build_dataset(tmp_path, **overrides)


@pytest.mark.parametrize("name", list_models(pretrained=True))
def test_pretrained_provenance_matches_bundled_recipe(name):
    expected = read_recipe(f"pretrained/{name}")
    recorded = create_model(name, pretrained=True).provenance["recipe"]
    cli_overrides = {"start": expected.start, "description": expected.description}  # --start changes both
    assert type(expected).from_mapping(recorded | cli_overrides, name) == expected


@pytest.mark.parametrize("filename", ["moffett.npz", "muufl_2.npz"], ids=["training", "validation"])
def test_compare_models_rejects_pretraining_cube_by_default(real_data, filename):
    models = {"lite": create_model("hsrmamba_lite_x4", pretrained=True)}
    with pytest.raises(InputError, match="--whole"):
        compare_models(models, [real_data / "train" / filename])


def save_imagery(directory, held_out_seed=0):
    """Write one collection of each kind, and return the options that select them."""
    band_counts = {"aerial": 4, "multispectral": 4, "hyperspectral": 30, "photograph": 3}
    for kind, band_count in band_counts.items():
        kept, held_out = (np.random.default_rng(seed).random((40, 50, band_count)) for seed in (9, held_out_seed))
        np.savez(directory / f"{kind}.npz", site_a=kept, site_b=held_out)
    return {"imagery": {kind: [kind] for kind in band_counts}, "validation_images": ["*_b"]}


@pytest.mark.parametrize("kind", [*IMAGERY_KINDS, "photograph"])
def test_imagery_scenes_are_independent_of_validation_images(tmp_path, kind):
    dataset, other = (build_dataset(tmp_path, kinds={kind: 1}, **save_imagery(tmp_path, seed)) for seed in (0, 1))
    assert dataset.scene_cache.float().std((1, 2)).min() > 0.9
    assert torch.equal(dataset.scene_cache, other.scene_cache)
    assert [crop.file for crop in dataset.training_crops] == ["a.npy", "b.npy"]
    assert dataset.describe()["imagery"] != other.describe()["imagery"]
    _, held_out_image = dataset.get_validation_batches()
    assert held_out_image.target.shape == (3, 30, 40, 50)


def test_scene_cache_shards_differ_and_are_independent_of_thread_count(tmp_path):
    thread_count = torch.get_num_threads()
    caches = []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            caches.append(build_dataset(tmp_path, shards=3).scene_cache)
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(thread_count)
    assert torch.equal(*caches)
    assert len(caches[0].unique(dim=0)) == 6


def test_blur_code_gives_probability_of_stated_psf(tmp_path, monkeypatch):
    box = Degradation(type="box")
    narrow = Degradation(type="gaussian", fwhm=0.25)  # equals the box at x2
    monkeypatch.setattr(degradations, "UNKNOWN_PSFS", [box])
    monkeypatch.setattr(degradations, "KNOWN_PSFS", [Degradation(), narrow])
    monkeypatch.setattr(degradations, "NOISE_PROBABILITY", 0)
    low_res, target, blur_code = build_dataset(tmp_path, known_blur=0.3, defocus=0.1, pixels=9 * 4000).batch(0, 0)
    is_box = (low_res - F.avg_pool2d(target, 2)).abs().amax((1, 2, 3)) < 1e-5
    probability = blur_code[:, 0]
    states_box = torch.isclose(blur_code, encode_blur(box, 2)).all(1)
    assert (probability == 1).float().mean() == pytest.approx(0.3, abs=0.03)
    assert torch.equal(is_box[probability == 1], states_box[probability == 1])
    assert is_box[probability == 0].all()
    is_likely = (probability > 0.6) & (probability < 1)
    assert is_box[is_likely].float().mean() == pytest.approx(1 - probability[is_likely].mean().item(), abs=0.03)


def test_defocus_matches_scipy_in_interior():
    images = torch.rand(1, 40, 30, 2)
    expected = torch.from_numpy(scipy.ndimage.gaussian_filter(images.numpy(), (0, 2, 2, 0), truncate=6))
    torch.testing.assert_close(degradations.defocus(images, 2.0)[:, 12:-12, 12:-12], expected[:, 12:-12, 12:-12])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"kinds": {"aerial": 1}}, "data.kinds.aerial: requires training images"),
        ({"scene_size": 17}, "data.scene_size: expected at least 18"),
        ({"imagery": {"aerial": ["a"]}}, "expected an .npz file with one array per image"),
    ],
)
def test_dataset_rejects_invalid_imagery_and_scene_size(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        build_dataset(tmp_path, **overrides)
