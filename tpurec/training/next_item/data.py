"""The events of a next-item job, and the model that they call for. Nothing here loads torch."""

from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from tpurec.embeddings.runtime import processes
from tpurec.training.inputs.columns.numbers import NO_NUMBER
from tpurec.training.inputs.columns.vocabularies import Vocabulary
from tpurec.training.inputs.files.datasets import Dataset
from tpurec.training.inputs.files.readings import Reading
from tpurec.training.inputs.names import column_name
from tpurec.training.next_item.catalogue import learn_catalogue
from tpurec.training.next_item.configs import (
    catalogue_of,
    check_time_unit,
    columns_of,
    is_semantic,
    make_config,
    takes_times,
)
from tpurec.training.next_item.events import EventColumns
from tpurec.training.next_item.histories import HELD_OUT, EventLog, places_in
from tpurec.training.notes import say
from tpurec.training.settings import NO_SEMANTIC_START, JobSettings, flag
from tpurec.training.splits import identity_of, open_files
from tpurec.training.warm_start import EarlierRun

if TYPE_CHECKING:
    from tpurec.training.next_item.task import NextItemTask

_ARGUMENTS = {"max_history": "max_history", "layers": "num_layers", "dropout": "dropout"}
_TIMES = ("time", "timestamp", "ts", "date", "datetime", "event_time", "created_at")
_NO_IDS = pa.array([*NO_NUMBER, "<na>", "undefined"], pa.large_string())


def choose_columns(
    user: str | None, item: str | None, time: str | None, config: dict[str, Any] | None
) -> EventColumns:
    """By the flags, and where they are `None` as in the run of `config`. An empty time is none."""
    before = columns_of(config) if config else (None, None, None)
    pairs = zip((user, item, time), before, strict=True)
    user, item, time = (old if new is None else column_name(new) for new, old in pairs)
    if user is None or item is None:
        raise ValueError("--task next-item needs --user and --item, the columns of their ids.")
    if config and takes_times(config) and not time:
        raise ValueError("This HSTU has learned from times, so --time must name a column of them.")
    return EventColumns(user, item, time or None)


def read_log(data: Dataset, columns: EventColumns, as_listed: bool = False) -> EventLog:
    """Every process sorts all events."""
    with processes.together("sort the events"):
        log = EventLog(data, columns, as_listed)
    say(log.describe())
    if columns.time is None and (found := next(filter(data.sources[0].has, _TIMES), None)):
        say(f"Warning: events count in the order of the files. To sort them, give --time {found}.")
    users = [_doubtful(part.users) for part in log]
    for name, ids in ((columns.user, pa.concat_arrays(users)), (columns.item, log.item_ids)):
        if odd := _doubtful(ids).to_pylist():
            say(
                f"Warning: {odd[0]} counts as an id in {name}. If it means none, remove its events."
            )
    return log


def _doubtful(ids: pa.Array) -> pa.Array:
    return ids.filter(pc.is_in(pc.ascii_lower(ids), _NO_IDS))


class EventData:
    """The files of a next-item job. `saved` is the run.json of a run that is resumed."""

    def __init__(
        self, settings: JobSettings, saved: dict[str, Any] | None, earlier: EarlierRun | None
    ) -> None:
        self._settings, self._earlier = settings, earlier
        run = saved or (earlier.saved if earlier else None)
        before = run["config"] if run and settings.init_from else None
        self._columns = choose_columns(settings.user, settings.item, settings.time, before)
        how = Reading.of(settings.separator, settings.header, run, saved is not None)
        self._data = open_files(settings, self._columns.names, how)[0]
        self.reading = self._data.reading

    def identity(self) -> dict[str, object]:
        return {"training": identity_of(self._data)}

    def resume(self, saved: dict[str, Any]) -> None:
        self.log = read_log(self._data, self._columns)

    def begin(self) -> dict[str, Any]:
        settings, earlier = self._settings, self._earlier
        model, width, arguments = self._model()
        self.log = log = read_log(self._data, self._columns)
        if not log.scored_users:
            raise ValueError(
                f"No user has {HELD_OUT + 1} different items, so none can be tested. Give an event "
                "to a row, and check --user and --item."
            )
        before, least = None, settings.columns.min_count
        if earlier:
            least = least or earlier.saved.get("min_count")
            check_time_unit(earlier.saved["config"], log.latest)
            items = catalogue_of(earlier.saved["config"])
            before = items, Vocabulary.of(items.keys, earlier.saved["histories"][0])
        items, vocabulary = learn_catalogue(log, least or 1, before, settings.evict_after)
        if before:
            new = int((places_in(before[0].keys, items.keys) < 0).sum())
            freed = len(before[0]) + new - len(items)
            say(f"{new:,} new item(s) get rows, and {freed:,} give theirs back.")
        config = make_config(model, width, arguments, self._columns, items, log.latest)
        return {"config": config, "histories": [vocabulary.history()], "min_count": least}

    def _model(self) -> tuple[str, int, dict[str, Any]]:
        """Its name, width and arguments. After an earlier run, only the dropout may change."""
        names = "model", "embedding_dim", *_ARGUMENTS
        chosen = {name: getattr(self._settings, name) for name in names}
        if self._earlier:
            if is_semantic(config := self._earlier.saved["config"]):
                raise ValueError(NO_SEMANTIC_START)
            own = {"model": config["model"], "embedding_dim": config["tables"][0]["embedding_dim"]}
            own |= {name: config["arguments"][key] for name, key in _ARGUMENTS.items()}
            for name in names:
                if name != "dropout" and chosen[name] not in (None, own[name]):
                    raise ValueError(
                        f"Cannot start from the run in {self._earlier.folder.path}: its "
                        f"{flag(name)} is {own[name]}. Leave that out."
                    )
                chosen[name] = own[name] if chosen[name] is None else chosen[name]
        arguments = {key: chosen[name] for name, key in _ARGUMENTS.items()}
        return chosen["model"], chosen["embedding_dim"], arguments

    def task(self, config: dict[str, Any]) -> "NextItemTask":
        from tpurec.training.next_item.task import NextItemTask

        return NextItemTask(config, self.log, self._settings, self._earlier)
