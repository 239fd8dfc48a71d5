"""`tpurec.Scorer`: the scoring that `tpurec serve` does, with no server."""

import os
import threading
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from tpurec.buckets import AnyPath
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.mesh import make_mesh
from tpurec.embeddings.runtime.targets import target_of
from tpurec.serving.columns import RawColumns, RefusedCell
from tpurec.serving.limits import MAX_IDS, MAX_ROWS
from tpurec.serving.programs import Programs, Size
from tpurec.serving.requests import BadRequest, Request, Values
from tpurec.serving.saved import open_saved
from tpurec.training.inputs.columns.encodings import Encoding
from tpurec.training.settings import check_precision

ROWS_LIMIT, IDS_LIMIT = 2**20, 2**26

Result = dict[str, np.ndarray] | BadRequest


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
        path: str | os.PathLike[str] | AnyPath,
        *,
        trust_code: bool = False,
        max_rows: int = MAX_ROWS,
        max_ids: int = MAX_IDS,
        precision: str | None = None,
    ) -> None:
        check_precision(precision)
        for name, value, limit in (("rows", max_rows, ROWS_LIMIT), ("ids", max_ids, IDS_LIMIT)):
            if not 1 <= value <= limit:
                raise ValueError(f"The most {name} of a batch must be 1 to {limit:,}, not {value}.")
        if processes.count() > 1:
            raise ValueError("A model is served by one process. Start a server on each host.")
        saved, mesh = open_saved(path, trust_code), make_mesh()
        usual = "medium" if target_of(mesh).tpu_kind else torch.get_float32_matmul_precision()
        self.max_rows, self.max_ids = max_rows, max_ids
        try:
            self._encoding = Encoding.from_json(saved.config["encoding"])
            self._columns = RawColumns(self._encoding, max_rows, max_ids)
            largest = Size(max_rows, max_ids)
            self._programs = Programs(saved, self._encoding, mesh, largest, precision or usual)
            self._programs.prepare()
            for example in RawColumns(self._encoding, ROWS_LIMIT, IDS_LIMIT).examples():
                self._columns.encode([example])
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"The config in {saved.path} is damaged ({error!r}).") from error
        except ValueError as error:
            raise ValueError(f"Cannot serve {saved.path}: {str(error).rstrip('.')}.") from error
        self.inputs, self.outputs = (
            self._columns.inputs,
            self._encoding.columns.outputs("probability"),
        )
        self._counts = np.zeros((len(self._encoding.columns.sparse), 2), np.int64)
        self._lock = threading.Lock()

    def score(self, columns: Mapping[str, Values]) -> dict[str, np.ndarray]:
        """Each label's probabilities, by the name of its output.

        Args:
            columns: for each raw column a value for each row, or one value for all. Text is read as
                in a file, and `None` is a missing value.
        """
        (result,) = self.score_batch([self.admit(columns)])
        if isinstance(result, BadRequest):
            raise result
        return result

    def admit(self, columns: Mapping[str, Values]) -> Request:
        """Check the names and the size of a request, so that it can join a batch."""
        return self._columns.admit(dict(columns))

    def score_batch(self, requests: Sequence[Request]) -> list[Result]:
        """A result or an error for each. Together they must keep to `max_rows` and `max_ids`."""
        rows, ids = sum(own.rows for own in requests), sum(own.ids for own in requests)
        if rows > self.max_rows or ids > self.max_ids:
            raise ValueError(f"A batch of {rows:,} rows and {ids:,} ids is too large; split it.")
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
