"""What the start-up comparisons of all kernels have in common."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array

from model.errors import is_crash


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def disagreement(
    run: Callable[[], Sequence[Array]], expected: Sequence[np.ndarray], names: Sequence[str], tolerance: float
) -> str | None:
    """Why a kernel is not to be used, if its results are not the expected ones."""
    try:
        found = jax.device_get(run())
    except Exception as error:  # Pallas' MosaicError and LoweringError have no narrower base
        if is_crash(error):
            raise
        return f"cannot run here ({first_line(error)})"
    for name, a, b in zip(names, found, expected, strict=False):
        if not (error_share := np.linalg.norm(a - b) / np.linalg.norm(b)) < tolerance:
            return f"differs from the reference by {error_share:.2%} in its {name}"
    return None
