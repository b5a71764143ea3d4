"""What the seed decides: when each request arrives, and which picture it carries."""

import numpy as np


def arrivals(count: int, rate: float, seed: int) -> list[float]:
    """Seconds from the start. The gaps are exponential, and scaled so that the whole has exactly this rate.

    Unscaled, 100 arrivals would miss it by a tenth on average, and by the same tenth at every rate.
    """
    times = np.random.default_rng([seed, 0]).exponential(size=count).cumsum()
    return [float(time) for time in times / times[-1] * count / rate]


def picture_numbers(count: int, share: float, seed: int) -> list[int]:
    """Picture 0 is the warm-up's, so even the first request can repeat. A repeat is of any earlier one."""
    random = np.random.default_rng([seed, 1])
    numbers, newest = [], 0
    for repeats in random.permutation(count) < round(share * count):
        newest += not repeats
        numbers.append(int(random.integers(newest + 1)) if repeats else newest)
    return numbers
