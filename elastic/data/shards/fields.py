"""A document's named values as bytes: a line of JSON with their names, types and shapes, then the values.

The bytes enter a set's fingerprint, so this layout can never change.
"""

import json
import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike


def pack_fields(fields: Mapping[str, ArrayLike]) -> np.ndarray:
    arrays = {name: np.asarray(fields[name]) for name in sorted(fields)}
    header = json.dumps(
        [[name, one.dtype.str, one.shape] for name, one in arrays.items()], separators=(",", ":")
    )
    return np.frombuffer(
        b"".join([header.encode(), b"\n", *(one.tobytes() for one in arrays.values())]), np.uint8
    )


def unpack_fields(packed: np.ndarray) -> dict[str, np.ndarray]:
    header, _, values = packed.tobytes().partition(b"\n")
    fields, offset = {}, 0
    for name, dtype, shape in json.loads(header):
        fields[name] = np.frombuffer(values, dtype, math.prod(shape), offset).reshape(shape).copy()
        offset += fields[name].nbytes
    return fields
