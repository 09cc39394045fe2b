"""How far scores would vary on other rows of the same kind."""

from collections.abc import Callable, Mapping

import numpy as np

_DRAWS, _LEAST_DRAWS, _WORK = 500, 100, 10**7


def intervals(
    figures_of: Callable[[np.ndarray], Mapping[str, float]], count: int
) -> dict[str, tuple[float, float]]:
    """The middle 95% of each figure, over draws of `count` row numbers with replacement."""
    generator = np.random.RandomState(0)
    draws = max(min(_DRAWS, _WORK // count), _LEAST_DRAWS)
    samples = [figures_of(generator.randint(count, size=count)) for _ in range(draws)]
    return {
        name: tuple(np.percentile([sample[name] for sample in samples], [2.5, 97.5]))
        for name in samples[0]
    }
