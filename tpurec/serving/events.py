"""Checks a request that is one history, and reads it with the code that reads an event log."""

import datetime
import decimal
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from tpurec.serving.columns import RequestSource, as_list, check_list, exact_below
from tpurec.serving.limits import DEFAULT_K, MAX_K
from tpurec.serving.requests import BadRequest, Extent, Input, Request, Values
from tpurec.training.inputs.files.sources import BadCell, Cells
from tpurec.training.next_item.configs import check_time_unit, columns_of, takes_times
from tpurec.training.next_item.events import id_keys, read_ids, read_times

_IDS = str | int | np.integer | uuid.UUID
_TIMES = str | int | np.integer | float | decimal.Decimal | datetime.date | np.datetime64


class HistoryColumns:
    """The inputs of a next-item model. A request's columns are its k, items and any times."""

    def __init__(self, config: dict[str, Any], extent: Extent) -> None:
        self._config, self._extent, self._columns = config, extent, columns_of(config)
        user, *self._names = self._columns.names
        self.k_name = next(name for name in ("k", "k1", "k2", "k3") if name not in self._columns)
        datatypes = zip(self._names, ("BYTES", "INT64"), strict=False)
        self.inputs = [*(Input(*own) for own in datatypes), Input(self.k_name, "INT64")]
        self._source, self._unused = RequestSource("", [*self._names, self.k_name]), {user}

    def warm_up(self) -> None:
        """Read a time as in training, so that a damaged config fails the load and no request."""
        if self._columns.time is not None:
            latest = min(self._config["encoding"]["latest_time"], 2**62)  # a float may round up
            self.read(Request([[1], ["1"], [latest]], 1, 1))

    def admit(self, given: Mapping[str, Values]) -> Request:
        *order, k_name = self._source.order_of(list(given), self._unused)
        for name, found in zip(self._names[: 1 + takes_times(self._config)], order, strict=False):
            if found is None:
                raise BadRequest(f"The input {name!r} is missing. Give it, even if it is empty.")
        for name in given.keys() - {*order, k_name}:
            self._check_user(name, given[name])
        names = [name for name in order if name is not None]
        for name in names:
            check_list(name, given[name])
            self._extent.check(name, len(given[name]))
        columns = [given[name] for name in names]
        if (events := len(columns[0])) != len(columns[-1]):
            raise BadRequest(
                f"The input {names[-1]!r} has {len(columns[-1]):,} value(s), and {names[0]!r} has "
                f"{events:,}. Give a time for each item."
            )
        k = DEFAULT_K if k_name is None else _read_k(k_name, given[k_name])
        return Request([[k], *columns], 1, events)

    def _check_user(self, name: str, values: Values) -> None:
        check_list(name, values)
        self._extent.check(name, len(values))
        if (users := len(set(map(str, as_list(values))))) > 1:
            raise BadRequest(
                f"The input {name!r} has {users:,} different users, and a request is one history. "
                "Send one for each user."
            )

    def read(self, request: Request) -> tuple[np.ndarray, np.ndarray]:
        """The keys of its items and their times, in order of time. Ties keep their order."""
        if not request.ids:
            return np.empty(0, np.int64), np.empty(0)
        each = zip(self._names, request.columns[1:], (_IDS, _TIMES), strict=False)
        arrays = {place: _as_text(*column) for place, column in enumerate(each)}
        cells = Cells(self._source, arrays, np.arange(request.ids))
        try:
            keys = id_keys(read_ids(cells, self._columns.item))
            if len(arrays) == 1:
                return keys, np.zeros(len(keys))
            times = read_times(cells, self._names[1])
        except BadCell as bad:
            name = self._names[bad.place]
            raise BadRequest(f"The input {name!r}, at index {bad.row}: {bad.problem}.") from None
        self._check_times(self._names[1], request.columns[2], np.abs(times.floats()).max())
        order = np.lexsort((times.fraction, times.whole))
        return keys[order], times.floats()[order]

    def _check_times(self, name: str, values: Values, latest: float) -> None:
        if latest >= exact_below(values):
            raise BadRequest(
                f"The input {name!r} has times that have lost digits as floats. Send INT64, FP64 "
                "or BYTES."
            )
        try:
            check_time_unit(self._config, latest)
        except ValueError as error:
            raise BadRequest(f"The input {name!r} is in another unit. {error}") from None


def _read_k(name: str, values: Values) -> int:
    check_list(name, values)
    (k,) = as_list(values) if len(values) == 1 else [values]
    k = int(k) if isinstance(k, str) and k.isdecimal() and len(k) < 10 else k
    if type(k) is bool or not isinstance(k, int | np.integer) or not 1 <= k <= MAX_K:
        raise BadRequest(
            f"The input {name!r} is {k!r:.40}. Give one whole number from 1 to {MAX_K:,}."
        )
    return int(k)


def _as_text(name: str, values: Values, kinds: Any) -> pa.Array:
    """As in a text file."""
    is_dates = isinstance(values, np.ndarray) and values.dtype.kind == "M"  # which lose their unit
    texts: list[bytes | None] = []
    for index, cell in enumerate(list(values) if is_dates else as_list(values)):
        if type(cell) is bool or not (cell is None or isinstance(cell, kinds | bytes)):
            forms = "text or an integer" if kinds is _IDS else "text, an int, a float64 or a date"
            raise BadRequest(f"The input {name!r} has {cell!r:.40} at index {index}. Send {forms}.")
        is_ready = cell is None or isinstance(cell, bytes)
        texts.append(cell if is_ready else str(cell).encode(errors="surrogatepass"))
    try:
        return pa.array(texts, pa.binary()).cast(pa.string())
    except pa.ArrowInvalid:
        raise BadRequest(f"The input {name!r} has text that is not valid UTF-8.") from None
