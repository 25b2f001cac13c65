"""BLAS and LAPACK calls that let other Python threads run, and work in place on parts of a matrix.

SciPy's Python wrappers do neither. Its Cython interface reaches the same library, and ctypes
releases the interpreter's lock around each call.
"""

import ctypes
from functools import cache, lru_cache
from typing import Any

import numpy as np
from scipy import LowLevelCallable
from scipy.linalg import cython_blas, cython_lapack

from kronfit.arrays import Array

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_TYPES: dict[str, tuple[str, Any]] = {"f": ("s", ctypes.c_float), "d": ("d", ctypes.c_double)}


@cache
def _function(name: str, kind: str) -> tuple[Any, Any, bool]:
    """The routine, its type of integer, and whether its last argument is LAPACK's status."""
    full = _TYPES[kind][0] + name
    module: Any = cython_blas if full in vars(cython_blas)["__pyx_capi__"] else cython_lapack
    found: Any = LowLevelCallable.from_cython(module, full)
    address = _pointer_in(found.function, found.signature.encode())
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * (found.signature.count(",") + 1))
    integer = ctypes.c_int if " int *" in found.signature else ctypes.c_int64
    return prototype(address), integer, module is cython_lapack and name != "laset"


@lru_cache(4096)
def _reference(ctype: Any, value: float) -> Any:
    return ctypes.byref(ctype(value))


def in_columns(matrix: Array) -> bool:
    """Whether it is a matrix of floats in Fortran order, or a block of one."""
    (down, across), size = matrix.strides, matrix.itemsize
    native = matrix.dtype.char in _TYPES and matrix.dtype.isnative and matrix.flags.aligned
    return native and down == size and across >= size * len(matrix) > 0


def call(name: str, dtype: np.dtype[Any], *arguments: bytes | int | float | Array) -> int:
    """As in the Fortran reference, but a matrix brings its leading dimension. Returns the status.

    Every matrix must be `in_columns`, and of this `dtype`. A vector is passed as its address.
    """
    (function, integer, reports), real = _function(name, dtype.char), _TYPES[dtype.char][1]
    passed: list[Any] = []
    for one in arguments:
        if isinstance(one, np.ndarray):
            passed.append(one.ctypes.data)
            if one.ndim == 2:
                passed.append(_reference(integer, one.strides[1] // one.itemsize))
        elif isinstance(one, bytes):
            passed.append(one)
        else:
            passed.append(_reference(real if isinstance(one, float) else integer, one))
    status = integer()
    function(*passed, *[ctypes.byref(status)] * reports)
    return status.value
