"""Seeded random sampling: scalars on the host, and tensors on the device."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor


class RandomSampler:
    """A NumPy generator and a torch generator with one seed. Scalars come from NumPy, so they need no device sync."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.device = device
        self.numpy_rng = np.random.default_rng(seed)
        self.torch_rng = torch.Generator(device).manual_seed(seed)

    def sample_bernoulli(self, probability: float) -> bool:
        return self.numpy_rng.random() < probability

    def sample_uniform(self, low: float, high: float) -> float:
        return self.numpy_rng.uniform(low, high)

    def sample_log_uniform(self, low: float, high: float) -> float:
        return low * math.exp(self.numpy_rng.random() * math.log(high / low))

    def sample_choice(self, choices: Any) -> Any:
        return choices[self.numpy_rng.integers(len(choices))]

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.torch_rng, device=self.device)

    def rand(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.torch_rng, device=self.device)

    def randint(self, high: int, shape: tuple[int, ...]) -> Tensor:
        return torch.randint(high, shape, generator=self.torch_rng, device=self.device)

    def sample_fractal_noise(self, count: int, size: int, exponent: float) -> Tensor:
        """Return unit-variance noise (count, size, size) with an amplitude spectrum of 1 / frequency**exponent."""
        vertical = torch.fft.fftfreq(size, device=self.device)
        horizontal = torch.fft.rfftfreq(size, device=self.device)
        frequency = torch.hypot(vertical[:, None], horizontal).clamp(min=self.sample_log_uniform(2, 12) / size)
        spectrum = torch.fft.rfft2(self.randn(count, size, size)) * frequency**-exponent
        noise = torch.fft.irfft2(spectrum, (size, size))
        return (noise - noise.mean((1, 2), keepdim=True)) / noise.std((1, 2), keepdim=True)

    def to_device(self, values: Any, dtype: torch.dtype = torch.float32) -> Tensor:
        """Copy host values to the device, asynchronously on CUDA."""
        return torch.from_numpy(np.array(values)).to(dtype).to(self.device, non_blocking=self.device.type == "cuda")
