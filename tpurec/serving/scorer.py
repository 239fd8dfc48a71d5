"""`tpurec.Scorer`: the scoring that `tpurec serve` does, with no server."""

import threading
from collections.abc import Mapping, Sequence

import numpy as np

from tpurec.serving.columns import RawColumns, RefusedCell
from tpurec.serving.limits import MAX_IDS, MAX_ROWS
from tpurec.serving.loading import IDS_LIMIT, ROWS_LIMIT, Source, loading
from tpurec.serving.programs import Programs, Size
from tpurec.serving.requests import (
    BadRequest,
    Extent,
    Request,
    Result,
    Values,
    check_batch,
    lone_answer,
)
from tpurec.training.inputs.columns.encodings import Encoding
from tpurec.training.settings import RANKING


class Scorer:
    """A run of `tpurec train`, or its export, that scores raw columns on the devices present.

    Making one loads the model, and compiles every size of batch. No later call compiles.

    Args:
        path: a local path, or a gs:// URI.
        trust_code: allow importing the `module:function` that the model was built by.
        max_rows: the most rows of a batch, and so of a request.
        max_ids: the same, for the values of all sparse columns together.
        precision: of matrix products, as in `tpurec predict`.

    Example:
        >>> from pathlib import Path
        >>> import tpurec
        >>> from tpurec.training.job import run_job
        >>> _ = Path("ads.csv").write_text("clicked,country,ad\\n" + "1,Peru,a\\n0,Chad,b\\n" * 10)
        >>> _ = run_job(tpurec.JobSettings(data=("ads.csv",), batch_size=8, devices=2, out="run"))
        >>> scorer = tpurec.Scorer("run", max_rows=8)
        >>> scorer.score({"country": ["Peru"], "ad": ["a", "b", "c"]})["probability"].shape
        (3,)
    """

    def __init__(
        self,
        path: Source,
        *,
        trust_code: bool = False,
        max_rows: int = MAX_ROWS,
        max_ids: int = MAX_IDS,
        precision: str | None = None,
    ) -> None:
        self.max_rows, self.max_ids, self.extent = max_rows, max_ids, Extent(max_rows)
        largest = Size(max_rows, max_ids)
        with loading(path, RANKING, trust_code, largest, precision) as (saved, mesh, precision):
            self._encoding = Encoding.from_json(saved.config["encoding"])
            self._columns = RawColumns(self._encoding, max_rows, max_ids)
            self._programs = Programs(saved, self._encoding, mesh, largest, precision)
            self._programs.prepare()
            for example in RawColumns(self._encoding, ROWS_LIMIT, IDS_LIMIT).examples():
                self._columns.encode([example])
        self.inputs, self.outputs = (
            self._columns.inputs,
            self._encoding.columns.outputs("probability"),
        )
        self.datatypes = dict.fromkeys(self.outputs, "FP32")
        self._counts = np.zeros((len(self._encoding.columns.sparse), 2), np.int64)
        self._lock = threading.Lock()

    def score(self, columns: Mapping[str, Values]) -> dict[str, np.ndarray]:
        """Each label's probabilities, by the name of its output.

        Args:
            columns: for each raw column a value for each row, or one value for all. Text is read as
                in a file, and `None` is a missing value.
        """
        return lone_answer(self.score_batch([self.admit(columns)]))

    def admit(self, columns: Mapping[str, Values]) -> Request:
        """Check the names and the size of a request, so that it can join a batch."""
        return self._columns.admit(dict(columns))

    def score_batch(self, requests: Sequence[Request]) -> list[Result]:
        """A result or an error for each. Together they must keep to `max_rows` and `max_ids`."""
        check_batch(requests, self.max_rows, self.max_ids)
        results: dict[int, Result] = {}
        while left := [index for index in range(len(requests)) if index not in results]:
            try:
                results |= zip(left, self._score([requests[index] for index in left]), strict=True)
            except RefusedCell as error:
                results[left[error.index]] = BadRequest(str(error))
            except ValueError as error:  # which does not say whose fault it is
                for index in left:
                    alone = len(left) == 1
                    results[index] = (
                        BadRequest(str(error)) if alone else self.score_batch([requests[index]])[0]
                    )
        return [results[index] for index in range(len(requests))]

    def counts(self) -> dict[str, tuple[int, int]]:
        """For each sparse column, the values scored, and those of them that have no row."""
        each = zip(self._encoding.columns.sparse, self._counts.tolist(), strict=True)
        return {column.name: (values, unseen) for column, (values, unseen) in each}

    def _score(self, requests: Sequence[Request]) -> list[Result]:
        rows = self._columns.encode(requests)
        with self._lock:  # two programs with collectives must not overlap
            probabilities = np.ascontiguousarray(self._programs.probabilities(rows).T)
            self._counts += self._encoding.count_unseen(rows)
        results: list[Result] = []
        at, has_nan = 0, np.isnan(probabilities).any()
        for request in requests:
            own, at = probabilities[:, at : at + request.rows], at + request.rows
            if has_nan and np.isnan(own).any():
                names = ", ".join(column.name for column in self._encoding.columns.dense)[:400]
                results.append(
                    BadRequest(f"The model predicts NaN; look for a huge value in {names}.")
                )
            else:
                results.append(dict(zip(self.outputs, own, strict=True)))
        return results
