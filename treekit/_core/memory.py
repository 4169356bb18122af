"""Host memory that JAX adopts without a copy."""

from __future__ import annotations

import math

import numpy as np

from treekit._core.dtypes import DType, HostArray, Shape

ALIGNMENT = 64  # On a CPU, JAX adopts memory that is aligned so, and copies any other.


def aligned_empty(shape: Shape, dtype: DType) -> HostArray:
    nbytes = math.prod(shape) * dtype.itemsize
    raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)
