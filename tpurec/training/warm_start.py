"""What a job with `--init-from` takes over from an earlier run. Nothing here loads torch."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tpurec.planners.spec.plans import Plan
from tpurec.training.inputs.columns.choices import Choices
from tpurec.training.inputs.columns.encodings import Encoding
from tpurec.training.inputs.columns.fitting import Fitted
from tpurec.training.inputs.columns.inference import as_written_in
from tpurec.training.inputs.columns.roles import Columns, Dense, Sparse
from tpurec.training.inputs.columns.vocabularies import Vocabulary, as_marks
from tpurec.training.inputs.files.datasets import Dataset
from tpurec.training.inputs.files.sources import DataSource
from tpurec.training.inputs.names import spellings
from tpurec.training.model.configs import model_path, table_entries
from tpurec.training.notes import say
from tpurec.training.run_folder.folder import RunFolder
from tpurec.training.settings import MODELS, JobSettings, check_task, flag

_MAY_CHANGE = ("min_count", "dropout")


@dataclass(frozen=True)
class EarlierRun:
    """A run to start from. `saved` is its run.json, and `step` the checkpoint of its model."""

    folder: RunFolder
    saved: dict[str, Any]
    step: int

    @classmethod
    def open(cls, settings: JobSettings) -> "EarlierRun":
        folder = RunFolder(settings.init_from or "")
        run = cls(folder, folder.read_run(), folder.model_step())
        check_task(run.saved["config"], settings.task, folder.path, "Give that --task.")
        note = "" if folder.read_result() else ", which has not finished"
        say(f"Starting from step {run.step:,} of the run in {folder.path}{note}.")
        return run

    @property
    def columns(self) -> Columns:
        return Columns.of_run(self.saved)

    @property
    def identity(self) -> list[int]:
        return [self.saved["checksum"], self.step]

    @cached_property
    def encoding(self) -> Encoding:
        return Encoding.from_json(self.saved["config"]["encoding"])

    def fitted(self) -> Fitted:
        encoding = self.encoding
        histories = self.saved.get("histories") or [None] * len(encoding.vocabularies)
        return Fitted(encoding, list(map(Vocabulary.of, encoding.vocabularies, histories)), [])

    def columns_for(self, data: Dataset, settings: JobSettings) -> Columns:
        """The run's columns. Any others in today's files are ignored, and listed.

        Raises if the settings ask for another model, or for other columns.
        """
        if conflicts := list(self._conflicts(settings, data.sources[0])):
            raise ValueError(
                f"Cannot start from the run in {self.folder.path}: {'; '.join(conflicts[:5])}. "
                "Leave that out, since the model and its columns come from the run."
            )
        choices = settings.columns
        columns, ignored = self.columns, {}
        for source in data.sources:
            used = {source.place(name) for name in columns.names if source.has(name)}
            for name in (name for at, name in enumerate(source.names) if name and at not in used):
                ignored[name] = columns.ignored.get(name, "not in the run that this starts from")
        sparse = tuple(
            replace(own, **{key: new for key, new in _asked(own, choices) if key in _MAY_CHANGE})
            for own in columns.sparse
        )
        decimals, optional = columns.decimals or choices.decimals, self._optional(data, choices)
        columns = replace(
            columns, sparse=sparse, ignored=ignored, decimals=decimals, optional=optional
        )
        return as_written_in(data, columns, choices.decimals or columns.decimal_commas)

    def _optional(self, data: Dataset, choices: Choices) -> tuple[str, ...]:
        """A model cannot lose an input, so a feature that the log has lost counts as empty."""
        columns, unwanted = (
            self.columns,
            {form for own in choices.ignore for form in spellings(own)},
        )
        features, optional = (
            {own.name for own in columns.dense} | {own.name for own in columns.sparse},
            columns.optional,
        )
        for name in columns.names:
            lacking = [source.name for source in data.sources if not source.has(name)]
            if name in unwanted and (name not in features or not lacking):
                raise ValueError(
                    f"The run in {self.folder.path} uses {name}, so it cannot be in --ignore."
                )
            if lacking and name in features and name not in optional:
                if name not in unwanted:
                    raise ValueError(
                        f"{lacking[0]} has no column {name!r}, which the run in {self.folder.path} "
                        f"uses. Add it, or give --ignore {name} to count it as empty."
                    )
                optional += (name,)
        return optional

    def config_for(self, encoding: Encoding, settings: JobSettings) -> dict[str, object]:
        """The run's own, with today's vocabularies. A model's function may have moved."""
        config = self.saved["config"]
        return config | {
            "model": model_path(settings.model) if settings.model else config["model"],
            "tables": table_entries(encoding, config["tables"][0]["embedding_dim"]),
            "encoding": encoding.to_json(),
        }

    def row_sources(self, encoding: Encoding) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """By feature, the run's row for each of today's, and which of those are new.

        A new value starts from row 0, by which it has been scored until now.
        """
        before, sources = self.encoding.vocabularies, {}
        for n, column in enumerate(encoding.columns.sparse):
            if np.array_equal(old := before[n], new := encoding.vocabularies[n]):
                continue
            if column.buckets:
                rows, is_new = np.arange(column.buckets), as_marks(new & ~old, column.buckets)
            else:
                rows = np.r_[0, np.searchsorted(old, new) + 1]
                is_new = np.r_[False, ~np.isin(new, old, assume_unique=True)]
            sources[encoding.features[n]] = np.where(is_new, 0, rows), is_new
        return sources

    def describe_growth(self, encoding: Encoding) -> str:
        sizes = (table["num_embeddings"] for table in self.saved["config"]["tables"])
        before, sources = (
            dict(zip(encoding.features, sizes, strict=True)),
            self.row_sources(encoding),
        )
        hashed = {
            encoding.features[n] for n, own in enumerate(encoding.columns.sparse) if own.buckets
        }
        new = sum(is_new.sum() for _, is_new in sources.values())
        freed = sum(before[name] - (~sources[name][1]).sum() for name in sources.keys() - hashed)
        return f"{new:,} new value(s) get rows, and {freed:,} give theirs back."

    def _conflicts(self, settings: JobSettings, source: DataSource) -> Iterator[str]:
        config, columns, choices = self.saved["config"], self.columns, settings.columns
        model, width = config["model"], config["tables"][0]["embedding_dim"]
        if settings.model not in (None, model) and {settings.model, model} & set(MODELS):
            yield f"its --model is {model}"
        if settings.embedding_dim not in (None, width):
            yield f"its --embedding-dim is {width}"

        by_place = {source.place(name): name for name in columns.names if source.has(name)}

        def known_as(name: str) -> str:
            return by_place.get(source.place(name), name) if source.has(name) else name

        labels = tuple(replace(label, name=known_as(label.name)) for label in choices.labels)
        if labels and labels != columns.labels:
            yield f"its labels are {', '.join(map(str, columns.labels))}"
        if choices.weight is not None and known_as(choices.weight) != (columns.weight or ""):
            yield f"its --weight is {columns.weight or 'none'}"
        for role, listed in (("dense", choices.dense), ("sparse", choices.sparse)):
            own = [column.name for column in getattr(columns, role)]
            if listed is not None and set(map(known_as, listed)) != set(own):
                yield f"its {flag(role)} is {','.join(own) or 'none'}"
        features: list[Dense | Sparse] = [*columns.dense, *columns.sparse]
        for name, options in choices.options.items():
            held = {key for own in features if own.name == known_as(name) for key in asdict(own)}
            yield from (f"it has no feature {name} with a {key}" for key in options.keys() - held)
        for column in features:
            for key, value in _asked(column, choices):
                if key not in _MAY_CHANGE and value != getattr(column, key):
                    yield f"the {key} of its {column.name} is {getattr(column, key)}"


def _asked(column: Dense | Sparse, choices: Choices) -> list[tuple[str, Any]]:
    """The fields of `column` that the user has set."""
    flags = {
        "transform": choices.transform,
        "buckets": choices.hash_buckets,
        "min_count": choices.min_count,
    }
    asked = {key: value for key, value in flags.items() if value is not None}
    for name in spellings(column.name):
        asked |= choices.options.get(name, {})
    return [(key, value) for key, value in asked.items() if hasattr(column, key)]


def resized(plan: Plan, config: dict[str, Any]) -> Plan:
    """The same placements for today's tables, whose sizes nobody could know beforehand."""
    rows = {table["name"]: table["num_embeddings"] for table in config["tables"]}
    tables = (
        replace(own, table=replace(own.table, num_embeddings=rows[own.table.name]))
        if own.table.name in rows
        else own
        for own in plan.tables
    )
    return replace(plan, tables=tuple(tables))
