"""Random label maps for synthetic scenes: fields, towns or dead leaves, with roads, small objects and shadows."""

import cmath
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from hsrblocks.training.any_sensor.random_sampler import RandomSampler

LABEL_COUNT = 256
SHADOW_LABEL = LABEL_COUNT - 1  # the lower labels are surface materials, and several regions can share one
SUPERSAMPLING_FACTOR = 3
MAX_LEAF_COUNT = 400
ROAD_POINT_COUNT = 80
_UNIT_SQUARE = np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j]) / 2
_UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(24) / 24) / 2  # of diameter 1


class _Canvas:
    """A supersampled label image. Points are complex numbers, in pixels from the center, before `rotation`."""

    def __init__(self, size: int, sampler: RandomSampler) -> None:
        self.size = size
        self.sampler = sampler
        self.image = Image.new("L", (size * SUPERSAMPLING_FACTOR, size * SUPERSAMPLING_FACTOR))
        self.image_draw = ImageDraw.Draw(self.image)
        is_axis_aligned = sampler.sample_bernoulli(0.2)
        angle = sampler.sample_uniform(-0.05, 0.05) if is_axis_aligned else sampler.sample_uniform(0, math.tau)
        self.rotation = cmath.exp(1j * angle)
        self.shadow_offset = 0j
        if sampler.sample_bernoulli(0.6):
            self.shadow_offset = cmath.rect(sampler.sample_uniform(0.3, 3), sampler.sample_uniform(0, math.tau))

    def sample_label(self) -> int:
        return int(self.sampler.sample_uniform(0, SHADOW_LABEL))

    def sample_position(self) -> complex:
        x = self.sampler.sample_uniform(-0.6, 0.6)
        y = self.sampler.sample_uniform(-0.6, 0.6)
        return complex(x, y) * self.size / self.rotation

    def fill_polygon(self, vertices: np.ndarray, label: int, casts_shadow: bool = False) -> None:
        if casts_shadow and self.shadow_offset:
            self.image_draw.polygon(self._to_image_coordinates(vertices + self.shadow_offset), SHADOW_LABEL)
        self.image_draw.polygon(self._to_image_coordinates(vertices), label)

    def draw_polyline(self, points: np.ndarray, width: float, label: int) -> None:
        self.image_draw.line(self._to_image_coordinates(points), label, max(round(width * SUPERSAMPLING_FACTOR), 1))

    def _to_image_coordinates(self, points: np.ndarray) -> Sequence[float]:
        """Return the flat list x0, y0, x1, y1, ... that Pillow takes."""
        return ((points * self.rotation + self.size * (0.5 + 0.5j)) * SUPERSAMPLING_FACTOR).view(np.float64).tolist()


def draw_layout(size: int, sampler: RandomSampler) -> np.ndarray:
    """Return a square uint8 label map with `size * SUPERSAMPLING_FACTOR` rows."""
    canvas = _Canvas(size, sampler)
    draw_background = sampler.sample_choice(
        [_draw_fields, _draw_fields, _draw_town, _draw_dead_leaves, _draw_dead_leaves]
    )
    draw_background(canvas)
    relative_area = (size / 128) ** 2
    if sampler.sample_bernoulli(0.6):
        for _ in range(sampler.numpy_rng.poisson(1.5 * relative_area**0.5)):
            _draw_road(canvas)
    if sampler.sample_bernoulli(0.6):
        for _ in range(sampler.numpy_rng.poisson(3 * relative_area)):
            _draw_object_cluster(canvas)
    return np.asarray(canvas.image)


def _scale_polygon(vertices: np.ndarray, width: float, height: float) -> np.ndarray:
    return vertices.real * width + 1j * vertices.imag * height


def _split_into_parcels(canvas: _Canvas, parcel_size: float) -> list[np.ndarray]:
    """Split the canvas recursively into quadrilaterals about `parcel_size` pixels wide."""
    sampler = canvas.sampler
    skew = sampler.sample_choice([0, 0, 0.02, 0.15])
    pending = [_UNIT_SQUARE * 1.5 * canvas.size]
    parcels = []
    while pending:
        a, b, c, d = pending.pop()
        if abs(b - a) < abs(c - b) * sampler.sample_log_uniform(0.4, 2.5):
            a, b, c, d = b, c, d, a  # the edge ab is split, and should usually be the longer one
        if abs(b - a) < parcel_size * sampler.sample_log_uniform(0.7, 2):
            parcels.append(np.array([a, b, c, d]))
            continue
        split_fraction = sampler.sample_uniform(0.3, 0.7)
        top = a + (b - a) * split_fraction
        bottom = d + (c - d) * (split_fraction + skew * sampler.sample_uniform(-1, 1))
        pending += [np.array([a, top, bottom, d]), np.array([top, b, c, bottom])]
    return parcels


def _draw_fields(canvas: _Canvas) -> None:
    sampler = canvas.sampler
    parcels = _split_into_parcels(canvas, sampler.sample_log_uniform(12, 70))
    border_label = canvas.sample_label()
    border_width = sampler.sample_log_uniform(0.3, 2.5)
    for corners in parcels:
        canvas.fill_polygon(corners, canvas.sample_label())
    border_probability = sampler.sample_choice([0, 0.15, 0.5, 1])
    for corners in parcels:
        if sampler.sample_bernoulli(border_probability):
            canvas.draw_polyline(corners[:-1], border_width, border_label)  # two of the four edges


def _draw_town(canvas: _Canvas) -> None:
    sampler = canvas.sampler
    house_size = sampler.sample_log_uniform(3, 16)
    street_label = canvas.sample_label()
    street_width = sampler.sample_log_uniform(1, 6)
    for corners in _split_into_parcels(canvas, house_size * sampler.sample_uniform(3, 6)):
        canvas.fill_polygon(corners, canvas.sample_label())
        a, b, c, _ = corners
        edges = np.array([b - a, c - b])
        for _ in range(sampler.numpy_rng.poisson(4)):
            center = corners.mean() + edges @ sampler.numpy_rng.uniform(-0.35, 0.35, 2)
            width = house_size * sampler.sample_log_uniform(0.5, 2)
            height = house_size * sampler.sample_log_uniform(0.5, 2)
            roof = center + _scale_polygon(_UNIT_SQUARE, width, height)
            canvas.fill_polygon(roof, canvas.sample_label(), casts_shadow=True)
        canvas.draw_polyline(np.append(corners, a), street_width, street_label)


def _draw_dead_leaves(canvas: _Canvas) -> None:
    """Draw the dead leaves model: occluding shapes with a power-law size distribution."""
    sampler = canvas.sampler
    min_size = sampler.sample_log_uniform(3, 40)
    is_axis_aligned = sampler.sample_bernoulli(0.3)
    ellipse_probability = sampler.sample_choice([0, 0.5, 1])
    leaf_count = int(min(sampler.sample_uniform(0.2, 1) * (canvas.size / min_size) ** 2, MAX_LEAF_COUNT)) + 3
    for _ in range(leaf_count):
        size = min(min_size * sampler.sample_uniform(1e-4, 1) ** -0.7, canvas.size)
        elongation = sampler.sample_log_uniform(1, 2.2)
        vertices = _UNIT_CIRCLE if sampler.sample_bernoulli(ellipse_probability) else _UNIT_SQUARE
        if not is_axis_aligned and sampler.sample_bernoulli(0.3):
            jitter = sampler.numpy_rng.normal(0, 0.5 / len(vertices), 2 * len(vertices)).view(complex)
            vertices = vertices + _UNIT_SQUARE[0] * jitter
        rotation = 1 if is_axis_aligned else cmath.exp(1j * sampler.sample_uniform(0, math.tau))
        vertices = _scale_polygon(vertices, size * elongation, size / elongation) * rotation
        vertices = canvas.sample_position() + vertices
        canvas.fill_polygon(vertices, canvas.sample_label(), casts_shadow=sampler.sample_bernoulli(0.4))


def _draw_road(canvas: _Canvas) -> None:
    """Draw a road whose curvature is a random walk, sometimes with shoulders."""
    sampler = canvas.sampler
    middle = ROAD_POINT_COUNT // 2
    curvature_std = sampler.sample_choice([0, 0, 0.01, 0.04])
    headings = sampler.numpy_rng.normal(0, curvature_std, ROAD_POINT_COUNT).cumsum().cumsum() / 4
    headings = headings - headings[middle] + sampler.sample_uniform(0, math.tau)
    points = np.exp(1j * headings).cumsum() * canvas.size / 30
    points = points - points[middle] + canvas.sample_position()
    width = sampler.sample_log_uniform(0.5, 9)
    if sampler.sample_bernoulli(0.4):
        canvas.draw_polyline(points, width + sampler.sample_uniform(1, 5), canvas.sample_label())
    canvas.draw_polyline(points, width, canvas.sample_label())


def _draw_object_cluster(canvas: _Canvas) -> None:
    """Draw small objects of one material, such as trees or cars, either scattered or in a row."""
    sampler = canvas.sampler
    center = canvas.sample_position()
    size = sampler.sample_log_uniform(1, 8)
    label = canvas.sample_label()
    vertices = sampler.sample_choice([_UNIT_SQUARE, _UNIT_CIRCLE])
    spacing = size * sampler.sample_uniform(1.3, 3) * sampler.sample_choice([0, 0, 1, 1j])  # 0 scatters them
    for index in range(int(sampler.sample_log_uniform(1, 25))):
        offset = index * spacing if spacing else complex(*sampler.numpy_rng.normal(0, 4 * size, 2))
        polygon = center + offset + vertices * size * sampler.sample_uniform(0.8, 1.2)
        canvas.fill_polygon(polygon, label, casts_shadow=True)
