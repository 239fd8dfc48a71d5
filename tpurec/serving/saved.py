"""Opens a run or its export for serving: its config and weights, and no optimizer state."""

import os
from typing import Any, NamedTuple

from tpurec.buckets import AnyPath, as_path
from tpurec.checkpoints.loading import open_checkpoint
from tpurec.export.outputs import CONFIG
from tpurec.export.reading import open_export
from tpurec.export.runs import MODEL_TYPE, names_code
from tpurec.training.notes import say
from tpurec.training.run_folder.folder import RunFolder


class SavedModel(NamedTuple):
    """A run's config, and its state dict, whose large entries are still in their files."""

    path: AnyPath
    config: dict[str, Any]
    weights: dict[str, Any]


def open_saved(path: str | os.PathLike[str] | AnyPath, trust_code: bool) -> SavedModel:
    folder = RunFolder(as_path(path, "The model"))
    if folder.has_run():
        config = folder.read_run()["config"]
        weights = open_checkpoint(folder.checkpoint(step := folder.model_step())).weights
        if folder.read_result() is None:
            say(
                f"The run in {folder.path} has not finished; this is its model after step {step:,}."
            )
    elif (folder.path / CONFIG).exists():
        config, weights = open_export(folder.path)
        if config.get("model_type") != MODEL_TYPE:
            raise ValueError(
                f"{folder.path} does not say how to read raw columns. Only what `tpurec train` has "
                "made, or `tpurec export` of that, can be served."
            )
    else:
        raise ValueError(
            f"{folder.path} has neither run.json nor {CONFIG}. Give the --out of tpurec train, or "
            "its export."
        )
    if names_code(config) and not trust_code:
        raise ValueError(
            f"{folder.path} builds its model by importing {config.get('model')!r}. If you trust "
            "that, give --trust-code, or trust_code=True in Python."
        )
    return SavedModel(folder.path, config, weights)
