"""The record of the corrections that inference applied to a scene."""

from collections.abc import Collection
from dataclasses import dataclass, field

MAX_LISTED_BANDS = 8


@dataclass
class CorrectionReport:
    """The corrections that were applied to one scene. Bands are indexed from 0.

    Attributes:
        hot_value_count: The number of input values that were excluded from the model's input as hot pixels.
        noisy_bands: The bands that were excluded from the model's input as noise.
        clamped_block_count: The number of input values whose output block had a negative value raised to zero.
        mean_corrected_bands: The bands whose mean was corrected in at least one region.
    """

    hot_value_count: int = 0
    noisy_bands: set[int] = field(default_factory=set)
    clamped_block_count: int = 0
    mean_corrected_bands: set[int] = field(default_factory=set)

    def format_summary(self) -> str:
        """Return one line that lists the corrections, or an empty string if there were none."""
        parts = []
        if self.hot_value_count:
            parts.append(f"hot values excluded from the model: {self.hot_value_count:,}")
        if self.noisy_bands:
            parts.append(f"noisy bands excluded from the model: {_format_bands(self.noisy_bands)}")
        if self.clamped_block_count:
            parts.append(f"input values whose negative output was clamped: {self.clamped_block_count:,}")
        if self.mean_corrected_bands:
            parts.append(f"band means corrected: {_format_bands(self.mean_corrected_bands)}")
        return "; ".join(parts)


def _format_bands(bands: Collection[int]) -> str:
    indices = ", ".join(map(str, sorted(bands)[:MAX_LISTED_BANDS]))
    return f"{len(bands)} (index {indices}{', ...' if len(bands) > MAX_LISTED_BANDS else ''})"
