"""A synthetic table of payments, with shared devices, drift and 0.5% fraud."""

import numpy as np
import pandas as pd

_DAY_COUNT = 120
_FRAUD_RATE = 0.005


def generate_payments(row_count: int, seed: int) -> pd.DataFrame:
    """Return `row_count` payments, ordered by day, with the label column "fraud".

    Most fraud comes from rings, each of which uses a few devices and IP addresses for some weeks.
    Rings also use customers' devices and cards, and customers occasionally use a ring's address.
    Half of all rows share one carrier's address. Amounts and the hour of fraud drift over time.
    """
    rng = np.random.default_rng(seed)

    def sample_mask(probability: float) -> np.ndarray:
        return rng.random(row_count) < probability

    customer_count = row_count // 6
    days = np.sort(rng.random(row_count)) * _DAY_COUNT
    is_fraud = sample_mask(_FRAUD_RATE)
    customers = (rng.random(row_count) ** 2 * customer_count).astype(int)
    devices = 2 * customers + sample_mask(0.2)
    addresses = np.where(sample_mask(0.5), -1, customers // 5)

    ring_count = max(row_count // 2500, 4)
    ring_peak_days = rng.uniform(-10, _DAY_COUNT + 10, ring_count)
    ring_std_days = rng.uniform(10, 45, ring_count)
    ring_logits = -np.square((days[is_fraud, None] - ring_peak_days) / ring_std_days) / 2
    rings = np.zeros(row_count, int)
    rings[is_fraud] = (ring_logits + rng.gumbel(size=ring_logits.shape)).argmax(1)
    rings[~is_fraud] = rng.integers(ring_count, size=np.sum(~is_fraud))
    is_ring_fraud = is_fraud & sample_mask(0.75)
    uses_ring_device = (is_ring_fraud & sample_mask(0.7)) | sample_mask(0.001)
    uses_ring_address = (is_ring_fraud & sample_mask(0.5)) | sample_mask(0.005)
    ring_devices = -1 - 3 * rings - rng.integers(3, size=row_count)
    ring_addresses = -2 - 2 * rings - rng.integers(2, size=row_count)
    devices = np.where(uses_ring_device, ring_devices, devices)
    addresses = np.where(uses_ring_address, ring_addresses, addresses)

    hours = np.where(
        is_fraud & sample_mask(0.5), rng.normal(2 + days / 30, 2), rng.normal(14, 5, row_count)
    )
    seconds = (np.floor(days) * 24 + hours % 24) * 3600
    uses_risky_channel = is_fraud & sample_mask(0.4)
    columns = {
        "id": np.arange(row_count),
        "created": np.datetime64("2024-01-01T00:00:00") + seconds.astype("timedelta64[s]"),
        "amount": np.exp(rng.normal(3 + days / 200 + 0.8 * is_fraud, 1)).round(2),
        "account_age": rng.exponential(np.where(is_fraud, 200, 400)).round(),
        "channel": np.where(
            uses_risky_channel, rng.choice([7, 19, 31], row_count), rng.integers(40, size=row_count)
        ),
        "country": rng.choice(list("ABCDEF"), row_count),
        "card": _make_opaque_ids("c", customers),
        "device": _make_opaque_ids("d", devices),
        "ip": _make_opaque_ids("ip", addresses),
        "fraud": is_fraud.astype(int),
    }
    return pd.DataFrame(columns)


def _make_opaque_ids(prefix: str, numbers: np.ndarray) -> np.ndarray:
    """Map `numbers` to shuffled string ids, so that an id does not reveal a ring."""
    distinct_numbers, indices = np.unique(numbers, return_inverse=True)
    shuffled_numbers = np.random.default_rng(0).permutation(len(distinct_numbers))
    return np.char.add(prefix, shuffled_numbers[indices].astype(str))
