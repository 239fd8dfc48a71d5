"""What a model asks of a request, and a request that has been checked. Nothing here loads torch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Values = Sequence[Any] | np.ndarray
"""A column: a value for each row, or one for all. A list of numbers may be a row of a 2-D array."""


class Float32s(list):
    """Numbers that JSON declares as FP32, and so may have been rounded by their sender."""

    __slots__ = ()


class BadRequest(ValueError):
    """The error of a request that cannot be scored. It names the input."""


class TooLarge(BadRequest):
    """The error of a request that has more rows or ids than a batch."""


class Input(NamedTuple):
    """A raw column. `datatype` is the protocol's name for the type that suits it best."""

    name: str
    datatype: str
    length: int | None = None
    """Of each row's list of numbers, if it holds one."""


class Request(NamedTuple):
    """A request's columns, in the order of the model's inputs, and its share of a batch.

    `ids` counts its sparse values, or is above their number.
    """

    columns: list[Values]
    rows: int
    ids: int
