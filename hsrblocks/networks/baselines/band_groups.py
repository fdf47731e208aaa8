"""Groups of adjacent bands, which SSPSR and MSDformer process with a shared branch."""

import torch
from torch import Tensor, nn

from hsrblocks.errors import InputError


class BandGroups(nn.Module):
    """Splits a cube into overlapping groups of adjacent bands, and merges them again.

    The last group is shifted to end at the last band, so it may overlap its predecessor by more than `group_overlap`.

    Args:
        band_count: Number of spectral bands.
        group_size: Number of bands per group, limited to `band_count`.
        group_overlap: Number of bands that adjacent groups have in common.

    Raises:
        InputError: If `group_overlap` is not less than `group_size`.
    """

    band_indices: Tensor
    groups_per_band: Tensor

    def __init__(self, band_count: int, group_size: int, group_overlap: int) -> None:
        super().__init__()
        if group_overlap >= group_size:
            raise InputError(f"group_overlap must be less than group_size ({group_size}), got {group_overlap}")
        self.band_count = band_count
        self.group_size = min(group_size, band_count)
        last_start = band_count - self.group_size
        starts = [*range(0, last_start, group_size - group_overlap), last_start]
        self.group_count = len(starts)
        band_indices = [start + offset for start in starts for offset in range(self.group_size)]
        groups_per_band = [band_indices.count(band) for band in range(band_count)]
        self.register_buffer("band_indices", torch.tensor(band_indices), persistent=False)
        self.register_buffer("groups_per_band", torch.tensor(groups_per_band), persistent=False)

    def split_bands(self, x: Tensor) -> Tensor:
        """Map (B, band_count, H, W) to (B * group_count, group_size, H, W), so that one call processes all groups."""
        return x.index_select(1, self.band_indices).reshape(-1, self.group_size, *x.shape[2:])

    def merge_groups(self, groups: Tensor) -> Tensor:
        """Invert `split_bands`, averaging where groups overlap. Also accepts (B, group_count * group_size, H, W)."""
        height, width = groups.shape[2:]
        groups = groups.reshape(-1, self.group_count * self.group_size, height, width)
        band_sums = groups.new_zeros(groups.shape[0], self.band_count, height, width)
        return band_sums.index_add(1, self.band_indices, groups) / self.groups_per_band[:, None, None]
