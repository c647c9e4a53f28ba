"""Tensors' bytes as numbers. Only checking an output imports this, and with it NumPy."""

import contextlib
from typing import Any

import numpy as np

from .arguments import Operand

Array = Any

# The gap between 1 and the next number.
_EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_FLOAT8_EPSILON = 2.0**-2
# Masks write or add -1e4, -1e9 or the type's limit, far from any real value.
_LEAST_MASK_VALUE = 9000
_MASK_GAP = 30


def element_type(operand: Operand) -> Any:
    """NumPy's type for one lane of an element. Bytes, for a type that it lacks or does not pack."""
    if operand.is_plain:
        name = operand.dtype.partition("x")[0]
        with contextlib.suppress(ImportError, TypeError):
            if name not in np.sctypeDict:
                # It teaches NumPy bfloat16 and the 8-bit floats, and can take seconds to import.
                import ml_dtypes  # noqa: F401
            return np.dtype(name)
    return np.dtype("uint8")


def as_array(operand: Operand, data: bytes | bytearray | memoryview) -> Array:
    flat = np.frombuffer(data, element_type(operand))
    return flat.reshape(operand.shape) if flat.size == np.prod(operand.shape) else flat


def bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def epsilon(dtype: Any) -> float:
    """Zero for integers and booleans."""
    return _EPSILON.get(dtype.name, _FLOAT8_EPSILON) if "float" in dtype.name else 0.0


def widened(array: Array) -> Array:
    """In a type that NumPy can subtract without overflow."""
    narrow = epsilon(array.dtype) and array.dtype.itemsize <= 2
    return array.astype("float32" if narrow else "float64")


def typical_size(array: Array) -> float:
    """The mean magnitude of the finite elements, without those that a mask has filled."""
    finite = widened(array)
    finite = finite[np.isfinite(finite)]
    if not finite.size:
        return 0.0
    sizes = np.abs(finite)
    huge = sizes >= _LEAST_MASK_VALUE
    if huge.any() and not huge.all():
        rest, has_one_sign = sizes[~huge], np.ptp(np.sign(finite[huge])) == 0
        if has_one_sign and sizes[huge].min() > _MASK_GAP * rest.max():
            return max(float(rest.mean(dtype="float64")), 1.0)
    return float(sizes.mean(dtype="float64"))
