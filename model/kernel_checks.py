"""What the start-up comparisons of attention and of the grouped matmul have in common."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array


def disagreement(
    run: Callable[[], Sequence[Array]], expected: Sequence[np.ndarray], names: Sequence[str], tolerance: float
) -> str | None:
    """Why a kernel is not to be used, if its results are not the expected ones."""
    try:
        found = jax.device_get(run())
    except (RuntimeError, ValueError, TypeError) as error:  # an older card, or a size that it lacks
        return f"cannot run here ({str(error).partition(chr(10))[0][:200]})"
    for name, a, b in zip(names, found, expected, strict=False):
        if not (error_share := np.linalg.norm(a - b) / np.linalg.norm(b)) < tolerance:
            return f"differs from the reference by {error_share:.2%} in its {name}"
    return None
