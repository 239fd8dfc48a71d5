"""The events of a job with `--model semantic`, and the semantic ids of their items."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tpurec.embeddings.runtime import processes
from tpurec.generative import check_installed
from tpurec.generative.codes import are_alike, choose_codebook_size, semantic_ids
from tpurec.training.inputs.files.readings import Reading
from tpurec.training.next_item.configs import catalogue_of, with_semantic_ids
from tpurec.training.next_item.data import EventData
from tpurec.training.notes import say
from tpurec.training.run_folder.folder import RunFolder
from tpurec.training.semantic.vectors import FileVectors, RunVectors
from tpurec.training.settings import JobSettings
from tpurec.training.splits import identity_of

if TYPE_CHECKING:
    from tpurec.training.semantic.task import SemanticTask

_SHARED_WITH_SASREC = (
    *("task", "data", "columns", "user", "item", "time", "separator", "header", "seed", "devices"),
    *("precision", "batch_size", "max_history", "epochs", "max_steps", "checkpoint_every"),
    *("keep_checkpoints", "plan", "negatives", "table_learning_rate", "resume", "overwrite"),
)


class SemanticData(EventData):
    """Without `--item-vectors`, it has `run_job` train SASRec in a folder within `folder`."""

    def __init__(
        self,
        settings: JobSettings,
        saved: dict[str, Any] | None,
        folder: RunFolder,
        run_job: Callable[[JobSettings], dict[str, Any]],
    ) -> None:
        check_installed()
        super().__init__(settings, saved, None)
        self._folder, self._run_job = folder, run_job
        self._vectors: RunVectors | FileVectors | None = None
        if (path := settings.item_vectors) and RunFolder(path).has_run():
            self._vectors = RunVectors(RunFolder(path))
            if not self._vectors.is_of(identity_of(self._data), self._columns):
                say(
                    f"Warning: the run in {path} had other files or columns. If it trained on "
                    "events that this job holds out, the metrics will be too high."
                )
        elif path:
            how = Reading.of(settings.separator, settings.header)
            self._vectors = FileVectors(path, self._columns.item, how)

    def identity(self) -> dict[str, object]:
        vectors = {"--item-vectors": self._vectors.identity()} if self._vectors else {}
        return super().identity() | vectors

    def begin(self) -> dict[str, Any]:
        settings, job = self._settings, super().begin()
        items = catalogue_of(job["config"])
        size = choose_codebook_size(len(items), settings.codebook_size)
        vectors = self._vectors or self._train_vectors()
        with processes.together("make semantic ids"):
            found = vectors.of(items)
            if len(items) > 1 and are_alike(found):
                say(
                    "Warning: the item vectors all point the same way, so the ids will mean "
                    "little. Look for a column of ids, counts or row numbers among them."
                )
            say("Clustering the item vectors.")
            codes = semantic_ids(found, size, settings.seed)
        codes = processes.from_first("share semantic ids", codes)
        say(f"Each of the {len(items):,} items has three codes, of {size:,} values each.")
        return job | {"config": with_semantic_ids(job["config"], codes, size, settings.beams)}

    def _train_vectors(self) -> RunVectors:
        settings, path = self._settings, self._folder.item_vectors_run
        say("Training SASRec first, for its item vectors.")
        shared = {name: getattr(settings, name) for name in _SHARED_WITH_SASREC}
        result = self._run_job(JobSettings(**shared, out=str(path)))
        if result["model_step"] == result["steps"]:
            say(
                "Warning: --epochs or --max-steps ended SASRec while it still gained. This run "
                "keeps its ids, even if it is resumed."
            )
        return RunVectors(RunFolder(path))

    def task(self, config: dict[str, Any]) -> "SemanticTask":
        from tpurec.training.semantic.task import SemanticTask

        return SemanticTask(config, self.log, self._settings, None)
