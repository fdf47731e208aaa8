"""Generators of HR training scenes, one for each value of a recipe's `data.kinds`."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hsrblocks.errors import import_optional
from hsrblocks.training.any_sensor.layouts import LABEL_COUNT, SHADOW_LABEL, SUPERSAMPLING_FACTOR, draw_layout
from hsrblocks.training.any_sensor.random_sampler import RandomSampler

BAND_COUNT = 24  # enough for 8 principal components, and small enough for the batched CUDA eigensolver
COLOR_CLUSTER_COUNT = 8
IMAGERY_CLUSTER_COUNT = 12
TEXTURE_LAYER_COUNT = 3
MIN_MOSAIC_PIXELS = 240
FEW_BANDS_PROBABILITY = 0.06  # that a scene repeats a few bands, to imitate grayscale, RGB and multispectral images
# The CC0 or public-domain images of scikit-image. The sampling weight grows with the variety of an image's content.
PHOTOGRAPH_WEIGHTS = {
    "astronaut": 5, "coffee": 4, "camera": 4, "chelsea": 2, "rocket": 3, "immunohistochemistry": 3, "coins": 1,
    "brick": 1, "grass": 1, "gravel": 2, "text": 1, "retina": 1, "hubble_deep_field": 1,
}  # fmt: skip


class SceneGenerator:
    """Generates random scenes of shape (BAND_COUNT, size, size).

    Args:
        cubes: Real cubes, each (C, H, W). All spectra are sampled from them.
        imagery: Real images, each (H, W, C), by kind.
        size: Height and width of a scene in pixels.
        sampler: TrainingDataset of randomness, which also sets the device.
    """

    def __init__(
        self, cubes: Sequence[Tensor], imagery: Mapping[str, Sequence[np.ndarray]], size: int, sampler: RandomSampler
    ) -> None:
        self.size = size
        self.sampler = sampler
        self.imagery = imagery
        self.real_kind = "aerial" if imagery.get("aerial") else "real"  # the most varied source of real structure
        self.cubes = [cube / cube.abs().mean((1, 2), keepdim=True) for cube in cubes]
        skimage_data = import_optional("skimage.data", "train")
        self.photographs: list[Tensor] = []
        for name, weight in PHOTOGRAPH_WEIGHTS.items():
            image = sampler.to_device(np.atleast_3d(getattr(skimage_data, name)())) / 255
            self.photographs += [image.permute(2, 0, 1).expand(3, -1, -1)] * weight

    def generate_standardized_scene(self, kind: str) -> Tensor:
        """Generate a scene of `kind`, and standardize each band so that float16 can represent it."""
        scene = SCENE_KINDS[kind](self)
        if self.sampler.sample_bernoulli(FEW_BANDS_PROBABILITY):
            band_indices = self.sampler.randint(BAND_COUNT, (self.sampler.sample_choice([1, 3, 3, 4, 6]),))
            scene = scene[band_indices].repeat(BAND_COUNT, 1, 1)[:BAND_COUNT]
        std, mean = torch.std_mean(scene, (1, 2), keepdim=True)
        return (scene - mean) / std.clamp(min=1e-9)

    def generate_real_scene(self) -> Tensor:
        """Crop a real cube, at its own resolution or rotated and rescaled."""
        cube = self._sample_band_subset(self.sampler.sample_choice(self.cubes))
        zoom = 1 if self.sampler.sample_bernoulli(0.3) else self.sampler.sample_log_uniform(0.55, 1.7)
        return self._sample_crop(cube, zoom)

    def generate_photograph_scene(self) -> Tensor:
        """Map a photograph's colors to real spectra, by blending a linear map with a soft color clustering."""
        sampler = self.sampler
        if self.imagery.get("photograph") and sampler.sample_bernoulli(0.5):
            return self._generate_color_scene(self._sample_mosaic("photograph"))
        image = self._sample_crop(sampler.sample_choice(self.photographs), sampler.sample_log_uniform(0.25, 1.1))
        colors = image.clamp(min=0).flatten(1).T ** sampler.sample_uniform(1, 2.2)
        rgb_spectra, cluster_spectra = self._sample_spectra(3 + COLOR_CLUSTER_COUNT).split([3, COLOR_CLUSTER_COUNT])
        clustered = self._assign_clusters(colors, COLOR_CLUSTER_COUNT) @ cluster_spectra * colors.mean(1, keepdim=True)
        pixels = (colors @ rgb_spectra / 3).lerp(clustered, sampler.sample_uniform(0, 0.7))
        scene = pixels.T.view(BAND_COUNT, self.size, self.size)
        return self._apply_sensor_model(scene, sampler.sample_uniform(0.1, 0.5))

    def generate_aerial_scene(self) -> Tensor:
        """Map RGB or RGB and near-infrared orthophotos to spectra."""
        return self._generate_color_scene(self._sample_mosaic("aerial"))

    def generate_multispectral_scene(self) -> Tensor:
        """Map satellite images to spectra, or interpolate between their bands."""
        sampler = self.sampler
        image = self._sample_mosaic("multispectral")
        if sampler.sample_bernoulli(0.5):
            scene = self._map_to_bands(image)
        else:
            positions = sampler.rand(BAND_COUNT) * (len(image) - 1)
            indices = positions.long().clamp(max=len(image) - 2)
            scene = image[indices].lerp(image[indices + 1], (positions - indices)[:, None, None])
        scene = self._sample_crop(scene, sampler.sample_log_uniform(0.5, 1.1))
        return self._apply_sensor_model(scene, sampler.sample_uniform(0.1, 0.4))

    def generate_hyperspectral_scene(self) -> Tensor:
        """Crop a mosaic of small hyperspectral images, at its own resolution or rotated and rescaled."""
        cube = self._sample_band_subset(self._sample_mosaic("hyperspectral"))
        zoom = 1 if self.sampler.sample_bernoulli(0.3) else self.sampler.sample_log_uniform(0.6, 1.5)
        return self._sample_crop(cube, zoom)

    def generate_drawn_scene(self) -> Tensor:
        """Fill the regions of a random label map with real spectra and random textures."""
        sampler = self.sampler
        labels = self._sample_label_map()
        materials = self._sample_spectra(int(sampler.sample_log_uniform(3, 40)))

        def sample_palette() -> Tensor:
            return materials[sampler.randint(len(materials), (LABEL_COUNT,))]

        palette = sample_palette()
        texture_palettes = [sample_palette() for _ in range(TEXTURE_LAYER_COUNT)]
        palette = palette.lerp(self._sample_spectra(LABEL_COUNT), sampler.sample_log_uniform(0.05, 0.7))
        palette *= (sampler.randn(LABEL_COUNT, 1) * sampler.sample_log_uniform(0.05, 0.6)).exp()
        palette[SHADOW_LABEL] = palette.mean(0) * sampler.sample_uniform(0.1, 0.6)
        scene = palette[labels]
        texture_amplitude = sampler.sample_log_uniform(0.01, 0.3)
        for layer_index, texture_palette in enumerate(texture_palettes):
            amplitudes = texture_amplitude * 0.7**layer_index * (sampler.randn(LABEL_COUNT) * 0.8).exp()
            weight = (self._sample_texture(labels) * amplitudes[labels]).tanh()
            # The first layer modulates the brightness, and the others mix in a second material.
            direction = palette if layer_index == 0 else texture_palette - palette
            scene.addcmul_(direction[labels], weight[..., None])
        scene = F.avg_pool2d(scene.permute(2, 0, 1)[None], SUPERSAMPLING_FACTOR)[0]
        sigma_range = (0.25, 0.75) if sampler.sample_bernoulli(0.8) else (0.75, 1.5)
        return self._apply_sensor_model(scene, sampler.sample_uniform(*sigma_range))

    def generate_mixed_scene(self) -> Tensor:
        """Composite regions of three scenes, one of which has low contrast and can be much darker."""
        sampler = self.sampler
        labels = self._sample_label_map()
        scenes = [self._generate_one_of([self.real_kind, self.real_kind, "photograph", "drawn"]) for _ in range(2)]
        background = self._sample_spectra(1)[0, :, None, None]
        scenes.append(background.lerp(self.generate_real_scene(), sampler.sample_log_uniform(0.01, 0.3)))
        masks = F.one_hot(labels % len(scenes), len(scenes)).permute(2, 0, 1).float()
        masks = F.avg_pool2d(masks, SUPERSAMPLING_FACTOR)
        masks = _apply_gaussian_blur(masks, sampler.sample_uniform(0.3, 0.9), sampler)
        gains = [sampler.sample_log_uniform(min_gain, 1) for min_gain in (0.3, 0.3, 0.02)]
        return torch.stack([scene * mask * gain for scene, mask, gain in zip(scenes, masks, gains, strict=True)]).sum(0)

    def generate_defocused_scene(self) -> Tensor:
        """Defocus a scene, as laboratory images often are. Without these, a model learns to sharpen real defocus."""
        scene = self._generate_one_of([self.real_kind, "photograph", "drawn", "drawn"])
        return self._apply_sensor_model(scene, self.sampler.sample_log_uniform(1.2, 4))

    def _generate_color_scene(self, image: Tensor) -> Tensor:
        # Mapped before it is resampled, so that materials mix linearly.
        scene = self._sample_crop(self._map_to_bands(image), self.sampler.sample_log_uniform(0.45, 1.15))
        return self._apply_sensor_model(scene, self.sampler.sample_uniform(0.1, 0.6))

    def _generate_one_of(self, kinds: Sequence[str]) -> Tensor:
        return SCENE_KINDS[self.sampler.sample_choice(kinds)](self)

    def _sample_mosaic(self, kind: str) -> Tensor:
        """Tile random images of `kind` and of one shape to (C, H, W). Mirroring a small image would be periodic."""
        first = self.sampler.sample_choice(self.imagery[kind])
        candidates = [image for image in self.imagery[kind] if image.shape == first.shape]
        row_count, column_count = (math.ceil(MIN_MOSAIC_PIXELS / length) for length in first.shape[:2])
        rows = [
            np.hstack([self.sampler.sample_choice(candidates) for _ in range(column_count)]) for _ in range(row_count)
        ]
        return self.sampler.to_device(np.vstack(rows)).permute(2, 0, 1)

    def _map_to_bands(self, image: Tensor) -> Tensor:
        """Map the few bands of `image` to BAND_COUNT, by random band responses and real spectra assigned by color."""
        sampler = self.sampler
        pixels = (image.flatten(1).T.clamp(min=0) / image.max()) ** sampler.sample_uniform(1, 2)
        brightness = pixels.mean(1, keepdim=True)
        chroma = (pixels + 0.1 * pixels.mean()).log()
        chroma -= chroma.mean(1, keepdim=True)
        chroma -= chroma.mean(0)
        chroma /= chroma.std().clamp(min=0.03)
        saturated = brightness * (chroma * sampler.sample_log_uniform(0.1, 0.6)).clamp(-2, 2).exp()
        linear = saturated @ (sampler.randn(len(image), BAND_COUNT) * sampler.sample_uniform(1, 4)).softmax(0)

        features = torch.cat([chroma, brightness / (brightness.std() + 1e-6) * sampler.sample_uniform(0, 1)], 1)
        spectra = self._sample_spectra(IMAGERY_CLUSTER_COUNT)
        spectra /= spectra.mean(1, keepdim=True)
        clustered = self._assign_clusters(features, len(spectra)) @ (spectra / spectra.mean(0)) * brightness
        return linear.lerp(clustered, sampler.sample_uniform(0, 0.7)).T.reshape(BAND_COUNT, *image.shape[1:])

    def _assign_clusters(self, features: Tensor, cluster_count: int) -> Tensor:
        """Return soft assignments (pixels, cluster_count) of `features` to centers at randomly chosen pixels."""
        centers = features[self.sampler.randint(len(features), (cluster_count,))]
        distances = (features[:, None] - centers).square().sum(2)
        temperature = distances.mean() * self.sampler.sample_log_uniform(0.1, 1) + 1e-6
        return (-distances / temperature).softmax(1)

    def _sample_band_subset(self, cube: Tensor) -> Tensor:
        """Simulate another sensor by stratified sampling of BAND_COUNT bands from part of a cube's spectral range."""
        sampler = self.sampler
        span = len(cube) * (1 if sampler.sample_bernoulli(0.5) else sampler.sample_uniform(0.2, 1))
        start = sampler.sample_uniform(0, len(cube) - span)
        band_indices = start + (np.arange(BAND_COUNT) + sampler.numpy_rng.random(BAND_COUNT)) * span / BAND_COUNT
        return cube[sampler.to_device(band_indices, torch.int64).clamp(max=len(cube) - 1)]

    def _sample_spectra(self, count: int) -> Tensor:
        """Return real spectra (count, BAND_COUNT), sometimes with the higher saturation of paints and plastics."""
        pixels = self._sample_band_subset(self.sampler.sample_choice(self.cubes)).flatten(1)
        spectra = pixels[:, self.sampler.randint(pixels.shape[1], (count,))].T.clamp(min=1e-3)
        brightness = spectra.mean(1, keepdim=True)
        chromaticity = (spectra / brightness) ** self.sampler.sample_choice([1, 1, 2, 4])
        return (chromaticity / chromaticity.mean(1, keepdim=True) * brightness).contiguous()

    def _sample_crop(self, image: Tensor, zoom: float) -> Tensor:
        """Return a randomly rotated crop (C, size, size) with reflection padding. A `zoom` of 1 never interpolates."""
        sampler = self.sampler
        if zoom < 1:
            resized_shape = [max(round(length * zoom), 1) for length in image.shape[1:]]
            image = F.interpolate(image[None], resized_shape, mode="bicubic", antialias=True)[0]
        if zoom != 1 and sampler.sample_bernoulli(0.6):
            angle = sampler.sample_uniform(0, math.tau)
        else:
            angle = sampler.sample_choice([0, math.pi / 2])
        cos = math.cos(angle)
        sin = math.sin(angle)
        _, height, width = image.shape
        offsets = (torch.arange(self.size, device=sampler.device) - self.size // 2) / max(zoom, 1)
        x = int(sampler.sample_uniform(0.15, 0.85) * width) + cos * offsets - sin * offsets[:, None]
        y = int(sampler.sample_uniform(0.15, 0.85) * height) + sin * offsets + cos * offsets[:, None]
        return _resample_image(image, x, y, "bicubic")

    def _sample_label_map(self) -> Tensor:
        """Return a supersampled label map, sometimes warped to imitate natural edges or pushbroom line jitter."""
        sampler = self.sampler
        size = self.size * SUPERSAMPLING_FACTOR
        labels = sampler.to_device(draw_layout(self.size, sampler), torch.uint8)
        warp_std = sampler.sample_log_uniform(0.2, 12) if sampler.sample_bernoulli(0.5) else 0
        noise = sampler.sample_fractal_noise(2, size, sampler.sample_uniform(1.7, 2.8))
        shift_x, shift_y = noise * warp_std * SUPERSAMPLING_FACTOR
        if sampler.sample_bernoulli(0.15):
            line_jitter = sampler.randn(self.size, 1).repeat_interleave(SUPERSAMPLING_FACTOR, 0)
            shift_x = shift_x + line_jitter * sampler.sample_uniform(0.3, 1.5)
        indices = torch.arange(size, device=sampler.device)
        return _resample_image(labels[None].float(), indices + shift_x, indices[:, None] + shift_y, "nearest")[0].long()

    def _sample_texture(self, labels: Tensor) -> Tensor:
        """Return a unit-variance texture with the shape of `labels`."""
        sampler = self.sampler
        size = len(labels)
        selector = sampler.sample_uniform(0, 1)
        if selector < 0.25:
            grayscale = sampler.sample_choice(self.cubes + self.photographs).mean(0, keepdim=True)
            crop = self._sample_crop(grayscale, sampler.sample_log_uniform(0.5, 2))
            texture = F.interpolate(crop[None], scale_factor=SUPERSAMPLING_FACTOR, mode="bilinear")[0, 0]
        else:
            texture = sampler.sample_fractal_noise(1, size, sampler.sample_uniform(0.7, 2.2))[0]
            if selector < 0.55:
                texture = (texture * sampler.sample_uniform(0.5, 3) + sampler.sample_uniform(-3, 0)).sigmoid()
        texture = (texture - texture.mean()) / (texture.std() + 1e-6)
        if sampler.sample_bernoulli(0.3):  # continuous across regions, like illumination
            return texture
        # A random shift for each label decorrelates the regions.
        shift_y, shift_x = sampler.randint(size, (2, LABEL_COUNT))[:, labels]
        x = torch.arange(size, device=sampler.device)
        y = x[:, None]
        texture = _resample_image(texture[None], x + shift_x, y + shift_y, "nearest")[0]
        if sampler.sample_bernoulli(0.15):  # periodic stripes, like crop rows
            frequencies = sampler.randn(2, LABEL_COUNT) * sampler.sample_log_uniform(0.1, 1) / SUPERSAMPLING_FACTOR
            frequency_x, frequency_y = frequencies[:, labels]
            texture = texture / 2 + (frequency_x * x + frequency_y * y).sin()
        return texture

    def _apply_sensor_model(self, scene: Tensor, sigma: float) -> Tensor:
        """Apply a Gaussian PSF, then add noise and sometimes column stripes at a log-normal level for each band."""
        sampler = self.sampler
        scene = _apply_gaussian_blur(scene, sigma, sampler)
        median_level = sampler.sample_log_uniform(0.002, 0.08)
        noise_levels = median_level * (sampler.randn(BAND_COUNT, 1, 1) * sampler.sample_uniform(0.2, 1.2)).exp()
        stripes = sampler.randn(BAND_COUNT, 1, self.size) * sampler.sample_choice([0, 0, 0, 0.3])
        return scene + (sampler.randn(*scene.shape) + stripes) * noise_levels * scene.std((1, 2), keepdim=True)


# The keys are part of the recipe format.
SCENE_KINDS: dict[str, Callable[[SceneGenerator], Tensor]] = {
    "real": SceneGenerator.generate_real_scene,
    "photograph": SceneGenerator.generate_photograph_scene,
    "drawn": SceneGenerator.generate_drawn_scene,
    "mixed": SceneGenerator.generate_mixed_scene,
    "soft": SceneGenerator.generate_defocused_scene,
    "aerial": SceneGenerator.generate_aerial_scene,
    "multispectral": SceneGenerator.generate_multispectral_scene,
    "hyperspectral": SceneGenerator.generate_hyperspectral_scene,
}


def _resample_image(image: Tensor, x: Tensor, y: Tensor, mode: str) -> Tensor:
    """Sample `image` (C, H, W) at the pixel coordinates `x` and `y`, with reflection padding."""
    _, height, width = image.shape
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1)
    return F.grid_sample(image[None], grid[None], mode, "reflection", align_corners=False)[0]


def _apply_gaussian_blur(image: Tensor, sigma: float, sampler: RandomSampler) -> Tensor:
    """Blur a square `image` (C, H, W), with `sigma` jittered independently for each axis."""
    indices = torch.arange(image.shape[1], device=sampler.device)

    def sample_blur_matrix() -> Tensor:
        axis_sigma = sigma * sampler.sample_log_uniform(0.8, 1.25)
        return (((indices[:, None] - indices) / axis_sigma).square() / -2).softmax(1)

    vertical = sample_blur_matrix()
    horizontal = sample_blur_matrix()
    return vertical @ image @ horizontal.T
