"""Turns the protocol's tensors into checked columns, and results into its tensors."""

import math
import struct
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from tpurec.serving.requests import BadRequest, Extent, Float32s, Values

DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BYTES": np.dtype(object),
}

_KINDS: dict[str, list[type]] = {"b": [bool], "i": [int], "u": [int], "f": [int, float], "O": [str]}
_JSON_TYPES = {name: {type(None), *_KINDS[dtype.kind]} for name, dtype in DTYPES.items()}
_MANY = 128
"""Below this many texts, a loop reads them sooner than NumPy does."""
_read_length = struct.Struct("<I").unpack_from


def _size(name: str, datatype: str, shape: Sequence[int], extent: Extent) -> int:
    """The number of values that a tensor declares. It is checked before any is read."""
    if datatype not in DTYPES:
        raise BadRequest(
            f"Input {name!r} has the datatype {datatype!r}. Use one of {', '.join(DTYPES)}."
        )
    if extent.is_history:
        if not shape or shape[0] < 0 or list(shape[1:]) not in ([], [1]):
            raise BadRequest(
                f"Input {name!r} has the shape {list(shape)}. A request is one history, so give "
                "[events], or [1] for a single value."
            )
    elif not 1 <= len(shape) <= 2 or shape[0] < 1 or shape[-1] < 0:
        raise BadRequest(
            f"Input {name!r} has the shape {list(shape)}. Give [rows], or [rows, n] for lists, "
            "with at least one row."
        )
    extent.check(name, shape[0])
    return math.prod(shape)


def from_json(name: str, datatype: str, shape: Sequence[int], extent: Extent, data: list) -> Values:
    """`data` is flat, or nested as its shape is."""
    if len(data) == 1 and shape == [1] and type(data[0]) in _JSON_TYPES.get(datatype, ()):
        return Float32s(data) if datatype == "FP32" else data  # a single row has dozens of these
    size, allowed = _size(name, datatype, shape, extent), _JSON_TYPES[datatype]
    if not allowed.issuperset(map(type, data)):
        if len(shape) == 2 and all(type(row) is list for row in data):
            if any(len(row) != shape[1] for row in data):
                raise BadRequest(
                    f"Input {name!r} has the shape {list(shape)}, but a row of another length. "
                    "Send lists of varied length as BYTES, written as in a text file."
                )
            data = list(chain.from_iterable(data))
        for value in data:
            if type(value) not in allowed:
                raise BadRequest(
                    f"Input {name!r} is {datatype} of shape {list(shape)}, but holds "
                    f"{value!r:.60}. Change the value, the datatype or the shape."
                )
    values = _in_rows(name, shape, size, data)
    return Float32s(values) if datatype == "FP32" else values


def from_raw(name: str, datatype: str, shape: Sequence[int], extent: Extent, raw: bytes) -> Values:
    """Numbers are little-endian. Each element of BYTES follows its length, which takes 4 bytes."""
    size = _size(name, datatype, shape, extent)
    if datatype == "BYTES":
        return _in_rows(name, shape, size, _texts(name, size, raw))
    dtype = DTYPES[datatype]
    if len(raw) != size * dtype.itemsize:
        raise BadRequest(
            f"Input {name!r} is {datatype} of shape {list(shape)}, which takes "
            f"{size * dtype.itemsize:,} bytes, but it has {len(raw):,}."
        )
    values = np.frombuffer(raw, np.uint8) != 0 if datatype == "BOOL" else np.frombuffer(raw, dtype)
    return _in_rows(name, shape, size, values)


def from_typed(name: str, datatype: str, shape: Sequence[int], extent: Extent, data: Any) -> Values:
    """`data` is a repeated field of gRPC's, whose integers may be wider than the datatype."""
    size = _size(name, datatype, shape, extent)
    try:
        if datatype == "BYTES":
            return _in_rows(name, shape, size, [value.decode() for value in data])
        return _in_rows(name, shape, size, np.array(list(data), DTYPES[datatype]))
    except UnicodeDecodeError:
        raise _not_text(name) from None
    except OverflowError:
        raise BadRequest(f"Input {name!r} has a value that {datatype} cannot hold.") from None


def to_raw(datatype: str, values: np.ndarray) -> bytes:
    """As `from_raw` reads it."""
    if datatype != "BYTES":
        return values.astype(DTYPES[datatype], copy=False).tobytes()
    return b"".join(len(text).to_bytes(4, "little") + text for text in map(str.encode, values))


def repeated(name: str) -> BadRequest:
    return BadRequest(f"Input {name!r} is given twice. Give each input once.")


def _in_rows(name: str, shape: Sequence[int], size: int, flat: Values) -> Values:
    if len(flat) != size:
        raise BadRequest(
            f"Input {name!r} has the shape {list(shape)}, but {len(flat):,} value(s). Make them "
            "agree."
        )
    if len(shape) == 1 or (width := shape[1]) == 1:
        return flat
    if isinstance(flat, np.ndarray):
        return flat.reshape(shape[0], width)
    return [flat[row * width : (row + 1) * width] for row in range(shape[0])]


def _texts(name: str, size: int, raw: bytes) -> list[str]:
    texts, end = [], 0
    try:
        if size >= _MANY and (quick := _short_texts(size, raw)):
            return quick
        for _ in range(size):
            start = end + 4
            end = start + _read_length(raw, end)[0]
            texts.append(raw[start:end].decode())
    except UnicodeDecodeError:
        if end <= len(raw):
            raise _not_text(name) from None
    except struct.error:
        end = -1
    if end != len(raw):
        raise BadRequest(
            f"Input {name!r} is not the {size:,} BYTES element(s) that its shape declares. Put "
            "each one after its length, as 4 little-endian bytes."
        )
    return texts


def _short_texts(size: int, raw: bytes) -> list[str] | None:
    """Where no text has a NUL or 256 bytes, the zeros show where each one starts, with no loop."""
    marked = np.frombuffer(bytearray(raw.replace(b"\0\0\0\0", b"\1\0\0\0")), np.uint8)
    if len(marked) - np.count_nonzero(marked) != 3 * size:
        return None
    zeros = np.flatnonzero(marked == 0)
    starts = zeros[::3] - 1
    ends = starts + 4 + np.frombuffer(raw, np.uint8)[starts]
    is_chain = starts[0] == 0 and ends[-1] == len(raw) and (ends[:-1] == starts[1:]).all()
    if not is_chain or (zeros[2::3] != starts + 3).any():
        return None
    marked[starts] = 0
    return marked.tobytes().decode().split("\0\0\0\0")[1:]


def _not_text(name: str) -> BadRequest:
    return BadRequest(f"Input {name!r} has bytes that are not UTF-8. Encode its text as UTF-8.")
