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


class Extent(NamedTuple):
    """How long an input may be: 1 to `most` rows or, in a history, 0 to `most` events."""

    most: int
    is_history: bool = False

    def check(self, name: str, length: int) -> None:
        if length > self.most:
            unit, advice = "rows", "Split it, or raise --max-rows"
            if self.is_history:
                unit, advice = "events", "Send the latest, or raise --max-ids"
            raise TooLarge(
                f"Input {name!r} has {length:,} {unit}, and a request may have {self.most:,}. "
                f"{advice}."
            )


class Request(NamedTuple):
    """A request's columns, in the order of the model's inputs, and its share of a batch.

    `ids` counts its sparse values, or is above their number. A history is one row.
    """

    columns: list[Values]
    rows: int
    ids: int


Result = dict[str, np.ndarray] | BadRequest


def lone_answer(results: Sequence[Result]) -> dict[str, np.ndarray]:
    """The outputs of a batch of one request, whose error is raised."""
    (result,) = results
    if isinstance(result, BadRequest):
        raise result
    return result


def check_batch(requests: Sequence[Request], max_rows: int, max_ids: int) -> None:
    rows, ids = sum(own.rows for own in requests), sum(own.ids for own in requests)
    if rows > max_rows or ids > max_ids:
        raise ValueError(f"A batch of {rows:,} rows and {ids:,} ids is too large; split it.")
