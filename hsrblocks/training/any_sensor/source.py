"""The `any_sensor` dataset for pretraining: patches of generated scenes, each with a random degradation."""

import functools
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from hsrblocks.data.cube import find_non_constant_bands
from hsrblocks.data.degradation import Degradation
from hsrblocks.data.scenes import find_cubes, select_cubes
from hsrblocks.data.splits import ReadOptions
from hsrblocks.errors import InputError
from hsrblocks.networks.subspace.conditioning import encode_blur
from hsrblocks.training.any_sensor.degradations import MARGIN_PIXELS, RandomDegradation, defocus, defocus_patches
from hsrblocks.training.any_sensor.imagery import ImageryKind, read_collection
from hsrblocks.training.any_sensor.random_sampler import RandomSampler
from hsrblocks.training.source import Batch, DatasetOptions, Setting, TrainingDataset, derive_seed

SceneKind = Literal["real", "photograph", "drawn", "mixed", "soft", "aerial", "multispectral", "hyperspectral"]
Fraction = Annotated[float, Field(ge=0, le=1)]
KINDS_WITHOUT_IMAGERY: list[SceneKind] = ["real", "photograph", "drawn", "mixed", "soft"]
VALIDATION_DEGRADATIONS = [Degradation(), Degradation(type="box"), Degradation(type="gaussian", fwhm=1.2)]
VALIDATION_DEFOCUS_SIGMA = 0.5  # LR pixels


class AnySensorOptions(ReadOptions, DatasetOptions):
    """The `data` section of a recipe with `type: any_sensor`. docs/recipes.md describes the keys."""

    type: str = "any_sensor"
    validation: Annotated[list[str], Field(min_length=1)]
    imagery: dict[ImageryKind, list[str]] = Field(default_factory=dict)
    validation_images: list[str] = Field(default_factory=list)
    scenes: PositiveInt = 2000
    scene_size: PositiveInt | None = None
    shards: PositiveInt = 1
    kinds: dict[SceneKind, NonNegativeFloat] = Field(default_factory=lambda: dict.fromkeys(KINDS_WITHOUT_IMAGERY, 1.0))
    sizes: Annotated[list[PositiveInt], Field(min_length=1)] = Field(default_factory=lambda: [8, 12, 17, 22, 27, 32])
    pixels: PositiveInt = 2**14
    known_blur: Fraction = 0.0
    defocus: Fraction = 0.0

    def build(self, setting: Setting) -> TrainingDataset:
        return AnySensorDataset(self, setting)


class AnySensorDataset(TrainingDataset):
    """Random patches of a cache of generated scenes. The patch size cycles through `options.sizes`."""

    def __init__(self, options: AnySensorOptions, setting: Setting) -> None:
        self.options = options
        self.setting = setting
        paths = find_cubes(setting.paths)
        self.collections = []
        for kind, names in sorted(options.imagery.items()):
            for path in select_cubes(paths, names, f"data.imagery.{kind}"):
                self.collections.append(read_collection(path, kind, options.validation_images))
                paths.remove(path)
        validation_paths = select_cubes(paths, options.validation, "data.validation")
        self.training_crops = [options.read(path)[0] for path in paths if path not in validation_paths]
        self.validation_crops = [options.read(path)[0] for path in validation_paths]
        self.scene_size = options.scene_size or (max(options.sizes) + 4 * MARGIN_PIXELS) * setting.scale
        self._check_options()
        self.degrade = RandomDegradation(options.sizes, setting.scale, options.known_blur, setting.device)

    def batch(self, step: int, rank: int) -> Batch:
        scale = self.setting.scale
        sampler = RandomSampler(derive_seed(self.setting.seed, step, rank), self.setting.device)
        low_res_size = self.options.sizes[step % len(self.options.sizes)]
        batch_size = max(self.options.pixels // low_res_size**2, 1)
        patches = self._sample_patches(batch_size, (low_res_size + 2 * MARGIN_PIXELS) * scale, sampler)
        # The model is invariant to a band's offset, which would only cost precision in TF32.
        patches -= patches.mean((1, 2), keepdim=True)
        if defocused_count := sampler.numpy_rng.binomial(batch_size, self.options.defocus):
            patches[:defocused_count] = defocus_patches(patches[:defocused_count], scale, sampler)

        low_res, blur_code = self.degrade(patches, sampler)
        interior = slice(MARGIN_PIXELS * scale, -MARGIN_PIXELS * scale)
        target = patches[:, interior, interior].contiguous()
        return Batch(low_res.permute(0, 3, 1, 2), target.permute(0, 3, 1, 2), blur_code)

    def get_validation_batches(self) -> list[Batch]:
        """Return one batch of degraded copies for each held-out cube and hyperspectral image."""
        cubes = [_select_usable_bands(crop.values, crop.file) for crop in self.validation_crops]
        for collection in self.collections:
            if collection.kind == "hyperspectral":
                cubes += [_select_usable_bands(image, name) for name, image in collection.validation.items()]
        return [self._make_validation_batch(cube.to(self.setting.device)) for cube in cubes]

    def describe(self) -> dict[str, Any]:
        description = {
            "band_step": self.options.band_step,
            "training": [crop.describe() for crop in self.training_crops],
            "validation": [crop.describe() for crop in self.validation_crops],
        }
        if self.collections:
            description["imagery"] = [collection.describe() for collection in self.collections]
        return description

    @functools.cached_property
    def scene_cache(self) -> Tensor:
        """The generated scenes (N, H, W, C) on the device. They do not depend on the number of CPU threads."""
        from hsrblocks.training.any_sensor.scenes import BAND_COUNT

        shape = (self.options.scenes, self.scene_size, self.scene_size, BAND_COUNT)
        cache = torch.empty(shape, dtype=torch.float16, device=self.setting.device)
        shards = cache.tensor_split(self.options.shards)
        thread_count = torch.get_num_threads()
        pool = ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,))
        try:
            list(pool.map(self.fill_shard, range(len(shards)), shards))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            torch.set_num_threads(thread_count)
        return cache

    def fill_shard(self, shard_index: int, shard: Tensor) -> None:
        """Generate the scenes of one independently seeded part of the cache on the CPU, and write them to `shard`."""
        from hsrblocks.training.any_sensor.scenes import SceneGenerator

        imagery: dict[str, list[np.ndarray]] = defaultdict(list)
        for collection in self.collections:
            imagery[collection.kind] += collection.training.values()
        cubes = [_select_usable_bands(crop.values, crop.file) for crop in self.training_crops]
        sampler = RandomSampler(derive_seed(self.setting.seed) + shard_index, torch.device("cpu"))
        generator = SceneGenerator(cubes, imagery, self.scene_size, sampler)
        kinds = sorted(self.options.kinds)
        weights = [self.options.kinds[kind] for kind in kinds]
        for index, kind in enumerate(sampler.numpy_rng.choice(kinds, len(shard), p=np.divide(weights, sum(weights)))):
            shard[index].copy_(generator.generate_standardized_scene(kind).permute(1, 2, 0))

    def _check_options(self) -> None:
        options = self.options
        if not self.training_crops:
            raise InputError(f"data.validation: {options.validation} selects every cube, leaving none for training")
        if not any(options.kinds.values()):
            raise InputError(f"data.kinds: expected at least one weight above 0, got {options.kinds}")
        available_kinds = {*KINDS_WITHOUT_IMAGERY, *(each.kind for each in self.collections if each.training)}
        for kind, weight in options.kinds.items():
            if weight and kind not in available_kinds:
                raise InputError(f"data.kinds.{kind}: requires training images under data.imagery.{kind}, got none")
        min_scene_size = (max(options.sizes) + 2 * MARGIN_PIXELS) * self.setting.scale
        if self.scene_size < min_scene_size:
            raise InputError(
                f"data.scene_size: expected at least {min_scene_size} for the largest of data.sizes, "
                f"got {self.scene_size}"
            )

    def _make_validation_batch(self, cube: Tensor) -> Batch:
        scale = self.setting.scale
        _, height, width = cube.shape
        target = cube[None, :, : height // scale * scale, : width // scale * scale]
        samples = [(target, degradation) for degradation in VALIDATION_DEGRADATIONS]
        if self.options.defocus:
            defocused = defocus(target.permute(0, 2, 3, 1), VALIDATION_DEFOCUS_SIGMA * scale)
            samples.append((defocused.permute(0, 3, 1, 2), Degradation()))
        blur_code = torch.stack([encode_blur(degradation, scale) for _, degradation in samples]).to(cube.device)
        return Batch(
            low_res=torch.cat([degradation(image, scale) for image, degradation in samples]),
            target=torch.cat([image for image, _ in samples]),
            blur_code=blur_code if self.options.known_blur else torch.zeros_like(blur_code),
        )

    def _sample_patches(self, batch_size: int, size: int, sampler: RandomSampler) -> Tensor:
        """Return float32 patches (batch_size, size, size, C), each flipped at random and all transposed at random."""
        origins = sampler.randint(self.scene_size - size + 1, (2, batch_size, 1))
        offsets = torch.arange(size, device=sampler.device)
        rows, columns = origins + torch.where(sampler.rand(2, batch_size, 1) < 0.5, offsets, size - 1 - offsets)
        scene_indices = sampler.randint(self.options.scenes, (batch_size, 1, 1))
        pixel_indices = [rows[:, :, None], columns[:, None]]
        if not sampler.sample_bernoulli(0.5):
            pixel_indices.reverse()
        packed_cache = self.scene_cache.view(torch.int64)  # 8-byte elements are gathered faster than 2-byte ones
        return packed_cache[scene_indices, *pixel_indices].view(torch.float16).float()


def _select_usable_bands(values: np.ndarray, name: str) -> Tensor:
    """Return the non-constant bands of `values` (H, W, C) that have no nodata, as (C, H, W) in float32."""
    is_usable = np.isfinite(values).all((0, 1)) & find_non_constant_bands(values)
    if not is_usable.any():
        raise InputError(f"{name}: data.type any_sensor needs a non-constant band without nodata, found none")
    return torch.from_numpy(values[..., is_usable].astype(np.float32)).permute(2, 0, 1).contiguous()
