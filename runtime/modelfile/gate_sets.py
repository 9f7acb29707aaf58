"""The rule that selects a row's *gate set*, from the channels in which it has links.

The tensor "links.gates" holds the gate sets in turn, each with a row per bucket of link counts.
Set 0 is the default. The others are for rows that lack a channel that most validation rows have.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from .container import check_keys

BAND_KEY_STRIDE = 2**16  # between the band keys of consecutive gate sets


@dataclass(frozen=True)
class GateSelector:
    """Maps a row's *pattern*, the bitwise OR of the bits of its channels with links, to a gate set.

    Attributes:
        channel_bits: A bit mask for each channel.
        set_by_pattern: The index of each pattern's gate set.
    """

    channel_bits: list[int]
    set_by_pattern: list[int]

    @classmethod
    def create_default(cls, channel_count: int) -> Self:
        """Return the selector that gives every row set 0."""
        return cls([0] * channel_count, [0])

    @property
    def set_count(self) -> int:
        """The number of gate sets."""
        return max(self.set_by_pattern) + 1

    def compute_patterns(self, channel_counts: np.ndarray) -> np.ndarray:
        """Return the patterns of rows with `channel_counts` links, shape (..., channel_count)."""
        return np.asarray(np.bitwise_or.reduce((channel_counts > 0) * self.channel_bits, axis=-1))

    def select_sets(self, channel_counts: np.ndarray) -> np.ndarray:
        """Return each row's gate set. The argument is that of `compute_patterns`."""
        return np.take(self.set_by_pattern, self.compute_patterns(channel_counts))

    def select_row_set(self, channel_indices: tuple[int, ...]) -> int:
        """Return the gate set of a single row that has links in these channels."""
        pattern = 0
        for channel_index in channel_indices:
            pattern |= self.channel_bits[channel_index]
        return self.set_by_pattern[pattern]

    def validate(self, channel_count: int, gate_row_count: int) -> None:
        """Raise ValueError unless every pattern has a gate set, and the sets have equal sizes."""
        pattern_count = len(self.set_by_pattern)
        if not (
            len(self.channel_bits) == channel_count
            and pattern_count.bit_count() == 1
            and all(0 <= bits < pattern_count for bits in self.channel_bits)
            and min(self.set_by_pattern) >= 0
            and gate_row_count % self.set_count == 0
        ):
            raise ValueError(
                f"expected gate sets for {channel_count} channels and {gate_row_count} rows of "
                f"links.gates, got {self.to_dict()!r:.120}"
            )

    def to_dict(self) -> dict[str, Any]:
        """Return the selector under the model file's keys."""
        return {"channel_bits": self.channel_bits, "by_pattern": self.set_by_pattern}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Invert `to_dict`."""
        check_keys(stored, "channel_bits", "by_pattern")
        return cls(list(map(int, stored["channel_bits"])), list(map(int, stored["by_pattern"])))


def compute_band_keys(set_indices: Any, link_counts: Any) -> np.ndarray:
    """Return the keys that select the bands of a regression's intervals, for arrays or integers.

    A key is the row's link count, plus `BAND_KEY_STRIDE` times its gate set if it has a link.
    """
    offsets = BAND_KEY_STRIDE * set_indices * (link_counts > 0)
    return np.asarray(offsets + np.minimum(link_counts, BAND_KEY_STRIDE - 1))
