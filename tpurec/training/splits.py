"""The rows that a job trains, validates and tests on, from files or from a generated click log."""

import os
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tpurec.planners.spec.plans import Plan
from tpurec.training.inputs.columns.encodings import check_sources, feature_name, warn_of_absent
from tpurec.training.inputs.columns.fitting import Fitted, check_cells, fit
from tpurec.training.inputs.columns.inference import infer_columns
from tpurec.training.inputs.columns.roles import Columns
from tpurec.training.inputs.files.datasets import Dataset, check_flags_apply, open_dataset
from tpurec.training.inputs.files.listings import undo_shell_order
from tpurec.training.inputs.files.readings import Reading
from tpurec.training.inputs.files.sources import TableSource
from tpurec.training.inputs.names import CRITEO, NUM_DENSE, NUM_SPARSE, column_name
from tpurec.training.model.configs import table_name
from tpurec.training.notes import say
from tpurec.training.scoring.groups import MAX_ROWS
from tpurec.training.settings import JobSettings
from tpurec.training.warm_start import EarlierRun

TEST_FRACTION, VALIDATION_FRACTION = 0.2, 0.1


class Splits(NamedTuple):
    """A job's rows, by what they are for.

    `train_rows` counts the data's rows that are not for testing, those that validate too.
    """

    train: Dataset
    validation: Dataset | None
    test: Dataset
    train_rows: int

    def identity(self) -> dict[str, object]:
        """What tells these rows from others, wherever the files lie."""
        parts = {"training": self.train, "validation": self.validation, "test": self.test}
        return {role: identity_of(data) for role, data in parts.items() if data is not None}


def identity_of(data: Dataset) -> dict[str, object]:
    files = [[file.name, file.rows, file.fingerprint] for file in data.sources]
    return {"rows": [data.start, data.stop], "files": files}


def open_splits(
    settings: JobSettings,
    resumed: dict[str, Any] | None = None,
    earlier: dict[str, Any] | None = None,
) -> Splits:
    """Rows that are held out by a fraction are the last ones.

    Files are read as by the run that is `resumed`, or by the `earlier` one that this starts from.
    Each is a run.json.
    """
    run, named = earlier if resumed is None else resumed, settings.columns.named
    how = Reading.of(settings.separator, settings.header, run, resumed is not None)
    if run and settings.init_from:
        named += Columns.of_run(run).names
        how = replace(how, is_lexical=False)
    data, test, validation = open_files(settings, named, how)
    if test is None:
        cut = _rows_kept(len(data), settings.test_fraction or TEST_FRACTION, "test")
        data, test = data[:cut], data[cut:]
    if validation is not None:
        return Splits(data, validation, test, len(data))
    if not settings.validates:
        return Splits(data, None, test, len(data))
    cut = _rows_kept(len(data), settings.validation_fraction or VALIDATION_FRACTION, "validation")
    return Splits(data[:cut], data[cut:], test, len(data))


def open_files(
    settings: JobSettings, named: list[str], how: Reading
) -> tuple[Dataset, Dataset | None, Dataset | None]:
    paths = (
        settings.data if how.is_lexical else undo_shell_order(list(map(os.fspath, settings.data)))
    )
    data = open_dataset(paths, named, how) if paths else replace(generate_clicks(), reading=how)
    if (source := data.sources[0]).is_text and len(source.names) == 1:
        raise ValueError(f"{source.name} has only one column. {source.describe()}")
    opened = {"data": data} if paths else {}
    for role, patterns in {"test": settings.test, "validation": settings.validation}.items():
        if patterns:
            opened[role] = open_dataset(patterns, named, data.reading)
    check_flags_apply(opened.values(), settings.separator, settings.header)
    seen: dict[tuple[int, int], str] = {}
    for role, own in opened.items():
        say(f"Read {own.describe()} of --{role}.")
        twins = []
        for file in own.sources:
            if (key := (file.rows, file.fingerprint)) in seen:
                twins.append(f"{file.name} has the same rows as {seen[key]}")
            seen.setdefault(key, f"{file.name} of --{role}")
        if twins:
            say(f"Warning: the rows of {len(twins):,} file(s) come twice. {twins[0]}.")
    return data, opened.get("test"), opened.get("validation")


def learn_encoding(
    splits: Splits, settings: JobSettings, earlier: EarlierRun | None = None
) -> Fitted:
    """From the training rows alone. Every cell of the job is checked on the way, in order."""
    if earlier:
        columns = earlier.columns_for(splits.train, settings)
    else:
        columns = infer_columns(splits.train, settings.columns)
        columns = _as_planned(columns, settings.plan) if settings.plan else columns
    say(str(columns))
    warn_of_absent(splits.train, columns)
    held_out = [(splits.validation, columns), (splits.test, for_testing(columns, splits, settings))]
    fitted = fit(splits.train, columns, earlier.fitted() if earlier else None, settings.evict_after)
    for data, own in held_out:
        if data is not None:
            check_cells(data, own)
    return fitted


def _as_planned(columns: Columns, plan: Plan) -> Columns:
    """Whole numbers that the plan has no table for are quantities alone."""
    planned = {placement.table.name for placement in plan.tables}
    unplanned = {
        own.name for own in columns.dense if table_name(feature_name(own.name)) not in planned
    }
    return replace(
        columns, sparse=tuple(own for own in columns.sparse if own.name not in unplanned)
    )


def for_testing(columns: Columns, splits: Splits, settings: JobSettings) -> Columns:
    """With the column of --group-by, which steers no training."""
    if settings.group_by is not None:
        if len(splits.test) > MAX_ROWS:
            raise ValueError(f"--group-by takes up to {MAX_ROWS:,} test rows. Test on fewer.")
        columns = replace(columns, group=column_name(settings.group_by))
        for source in splits.test.sources:
            source.place(settings.group_by)
    check_sources(splits.test, columns)
    return columns


def _rows_kept(rows: int, fraction: float, purpose: str) -> int:
    """The number of rows before the last `fraction`."""
    cut = int(rows * (1 - fraction) + 1e-9) if 0 < fraction < 1 else 0
    if not 0 < cut < rows:
        raise ValueError(
            f"A {purpose} fraction of {fraction} of {rows} row(s) leaves nothing to train or to "
            "test on. Choose one between 0 and 1, or give more rows."
        )
    return cut


def generate_clicks(rows: int = 50_000) -> Dataset:
    """A click log in Criteo's layout.

    Clicks follow a hidden effect for each id, two counts, and one pair of features.
    """
    random = np.random.default_rng(0)
    sizes = np.geomspace(8, 20_000, NUM_SPARSE).astype(int)
    sparse = (random.zipf(1.2, (rows, NUM_SPARSE)) - 1) % sizes
    activity = random.normal(size=(rows, NUM_DENSE))
    effects = [random.normal(size=size)[ids] for size, ids in zip(sizes, sparse.T, strict=True)]
    score = 0.3 * np.sum(effects, axis=0) + 0.5 * effects[0] * effects[1]
    score += 0.6 * (activity[:, 0] - activity[:, 1])
    clicked = random.logistic(size=rows) < score - score.mean() - 1.5
    dense = np.floor(np.exp(2 + activity))
    columns = [clicked.astype(np.float32), *dense.astype(np.float32).T, *sparse.T]
    return Dataset.of(TableSource("the click log in memory", pa.table(columns, names=CRITEO)))
