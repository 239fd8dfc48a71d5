"""The rows of a ranking job, and the model that they call for. Nothing here loads torch."""

from typing import TYPE_CHECKING, Any

from tpurec.training.inputs.columns.roles import Columns
from tpurec.training.model.configs import make_config
from tpurec.training.notes import say
from tpurec.training.settings import JobSettings
from tpurec.training.splits import for_testing, learn_encoding, open_splits
from tpurec.training.warm_start import EarlierRun

if TYPE_CHECKING:
    from tpurec.training.loop.clicks import ClickTask


class ClickData:
    """The files of a ranking job. `saved` is the run.json of a run that is resumed."""

    def __init__(
        self, settings: JobSettings, saved: dict[str, Any] | None, earlier: EarlierRun | None
    ) -> None:
        self._settings, self._earlier = settings, earlier
        self._splits = open_splits(settings, saved, earlier.saved if earlier else None)
        self.reading = self._splits.train.reading

    def identity(self) -> dict[str, object]:
        return self._splits.identity()

    def resume(self, saved: dict[str, Any]) -> None:
        say(str(columns := Columns.of_run(saved)))
        for_testing(columns, self._splits, self._settings)

    def begin(self) -> dict[str, object]:
        settings, earlier = self._settings, self._earlier
        encoding, vocabularies, warnings = learn_encoding(self._splits, settings, earlier)
        if earlier:
            config = earlier.config_for(encoding, settings)
            say(earlier.describe_growth(encoding))
        else:
            assert settings.model and settings.embedding_dim
            config = make_config(settings.model, settings.embedding_dim, encoding)
        histories = [vocabulary.history() for vocabulary in vocabularies]
        return {"warnings": warnings, "config": config, "histories": histories}

    def task(self, config: dict[str, Any]) -> "ClickTask":
        from tpurec.training.loop.clicks import ClickTask

        return ClickTask(config, self._splits, self._settings, self._earlier)
