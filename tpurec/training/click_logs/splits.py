"""The rows that a job trains, validates and tests on."""

from typing import Any, NamedTuple

from tpurec.training.click_logs.clicks import as_dataset, generate_clicks, rows_kept
from tpurec.training.inputs.columns.encodings import Encoding
from tpurec.training.inputs.columns.inference import infer_columns
from tpurec.training.inputs.columns.survey import check_cells, fit_encoding
from tpurec.training.inputs.files.datasets import Dataset, open_dataset
from tpurec.training.notes import say
from tpurec.training.settings import JobSettings

TEST_FRACTION, VALIDATION_FRACTION = 0.2, 0.1


class Splits(NamedTuple):
    """`train_rows` counts the data's rows that are not for testing, those that validate too."""

    train: Dataset
    validation: Dataset | None
    test: Dataset
    train_rows: int

    def identity(self) -> dict[str, Any]:
        """What tells these rows from others, wherever the files lie."""
        parts = {"training": self.train, "validation": self.validation, "test": self.test}
        return {
            role: {
                "rows": [data.start, data.stop],
                "files": [[own.name, own.rows, own.fingerprint] for own in data.sources],
            }
            for role, data in parts.items()
            if data is not None
        }


def open_splits(settings: JobSettings) -> Splits:
    named = settings.columns.named
    test = open_dataset(settings.test, named) if settings.test else None
    data = open_dataset(settings.data, named) if settings.data else as_dataset(generate_clicks())
    return split(data, test, settings)


def split(data: Dataset, test: Dataset | None, settings: JobSettings) -> Splits:
    """Held-out rows are the last ones."""
    if test is None:
        cut = rows_kept(len(data), settings.test_fraction or TEST_FRACTION, "test")
        data, test = data[:cut], data[cut:]
    if settings.validation:
        validation = open_dataset(settings.validation, settings.columns.named)
        return Splits(data, validation, test, len(data))
    if not settings.validates:
        return Splits(data, None, test, len(data))
    cut = rows_kept(len(data), settings.validation_fraction or VALIDATION_FRACTION, "validation")
    return Splits(data[:cut], data[cut:], test, len(data))


def learn_encoding(splits: Splits, settings: JobSettings) -> Encoding:
    """From the training rows alone. Every cell of the job is checked on the way."""
    columns = infer_columns(splits.train, settings.columns)
    say(str(columns))
    for held_out in filter(None, (splits.validation, splits.test)):
        check_cells(held_out, columns)
    return fit_encoding(splits.train, columns)
