"""Writes a trained model's probability of each label for each row of some files."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
from scipy.special import expit

from tpurec.buckets import as_path
from tpurec.compat.loggers import quiet_torchrec
from tpurec.embeddings.runtime import processes
from tpurec.files import replacing
from tpurec.training.inputs.columns.encodings import Encoding, check_sources, warn_of_absent
from tpurec.training.inputs.files.datasets import check_flags_apply, open_dataset
from tpurec.training.inputs.files.readings import Reading
from tpurec.training.inputs.rows import Rows
from tpurec.training.kept_columns import KeptColumns
from tpurec.training.notes import Track, say
from tpurec.training.results import CsvCells, as_lines, check_output
from tpurec.training.run_folder.folder import RunFolder
from tpurec.training.settings import RANKING, check_precision, check_task

_ROWS_A_MESSAGE = 2**20


def predict_files(
    directory: str | os.PathLike[str],
    patterns: Sequence[str],
    output: str | os.PathLike[str],
    batch_size: int,
    devices: int | None,
    track: Track,
    precision: str | None,
    separator: str | None = None,
    header: bool | None = None,
    keep: Sequence[str] = (),
    verbatim: bool = False,
) -> int:
    """Returns the number of rows. `output` appears only once it is whole.

    Several processes call this together, after `tpurec.init()`. The first writes `output`.
    """
    with processes.together("read a run"):
        check_precision(precision)
        folder, target = RunFolder(directory), as_path(output, "-o")
        if not processes.rank():
            check_output(target, folder.path, patterns)
        run = folder.read_run()
        check_task(run["config"], RANKING, folder.path, "Use tpurec recommend.")
        encoding = Encoding.from_json(run["config"]["encoding"])
    outputs, encoding = encoding.columns.outputs("probability"), encoding.without_labels()
    expected = [*encoding.columns.names, *keep]
    data = open_dataset(patterns, expected, Reading.of(separator, header, run))
    check_flags_apply([data], separator, header)
    say(f"Read {data.describe()}.")
    check_sources(data, encoding.columns)
    cells = CsvCells(verbatim)
    kept, unseen = KeptColumns(data, keep, outputs, cells), _Unseen(encoding)
    warn_of_absent(data, encoding.columns)

    quiet_torchrec()
    from tpurec.dense.precision import commands_precision
    from tpurec.embeddings.runtime.mesh import use_devices_of_each
    from tpurec.step.compiled import compile
    from tpurec.training.model.models import logits_of
    from tpurec.training.runs import open_run
    from tpurec.training.scoring.evaluation import Evaluator

    with ExitStack() as stack:
        stack.enter_context(use_devices_of_each(devices))
        stack.enter_context(commands_precision(precision))
        with processes.together("open the output"):
            if file := None if processes.rank() else stack.enter_context(replacing(target)):
                titles = cells.of(pa.array([*kept.titles, *outputs]))
                file.write(as_lines([titles[n : n + 1] for n in range(len(titles))]))
        step = compile(open_run(folder.path).model, loss_fn=logits_of(len(outputs)))
        evaluator = Evaluator(step, encoding, min(batch_size, len(data)))
        batches = evaluator.predict(data, track, "Predicting")
        for logits in _in_order(unseen.counting(batches), len(outputs)):
            if np.isnan(logits).any():
                raise FloatingPointError("The model predicts NaN; look for a huge dense value.")
            with processes.together("write predictions"):
                if file:
                    chances = [pa.array(own).cast(pa.string()) for own in expit(logits).T]
                    file.write(as_lines([*kept.take(len(logits)), *chances]))
        with processes.together("finish the predictions"):
            stack.close()
    unseen.warn()
    cells.tell("kept cell(s)")
    return len(data)


class _Unseen:
    """The counts of each sparse column's values, and of those that have no row of their own."""

    def __init__(self, encoding: Encoding) -> None:
        self._encoding = encoding
        self._counts = np.zeros((len(encoding.columns.sparse), 2), np.int64)
        self._has_rows = [len(keys) > 0 for keys in encoding.vocabularies]

    def counting(self, batches: Iterable[tuple[Rows, np.ndarray]]) -> Iterator[np.ndarray]:
        for rows, logits in batches:
            self._counts += self._encoding.count_unseen(rows)
            yield logits

    def warn(self) -> None:
        """Most likely such a column is spelled otherwise than in training."""
        counts = np.sum(processes.gather("count unseen values", self._counts), axis=0)
        each = zip(self._encoding.columns.sparse, counts, self._has_rows, strict=False)
        if shares := [
            f"{column.name} ({unseen / total:.0%})"
            for column, (total, unseen), has_rows in each
            if has_rows and 2 * unseen > total
        ]:
            say(f"Warning: most values were unseen or rare in training in {', '.join(shares)}.")


def _in_order(local: Iterable[np.ndarray], tasks: int) -> Iterator[np.ndarray]:
    """All logits, in every process. Each has a run of the rows, which waits in a scratch file."""
    if processes.count() == 1:
        yield from local
        return
    with tempfile.TemporaryFile() as scratch:
        scratch.writelines(logits.tobytes() for logits in local)
        scratch.seek(0)
        for turn in range(processes.count()):
            size = 4 * tasks * _ROWS_A_MESSAGE * (turn == processes.rank())
            while block := processes.gather("collect predictions", scratch.read(size))[turn]:
                yield np.frombuffer(block, np.float32).reshape(-1, tasks)
