"""The model that `tpurec train --out` has left in a folder.

A next-item model is one of `tpurec.models`, or Hugging Face's `Qwen3ForCausalLM`. Its config has
the items' ids.

A ranking model is called as `model(dense_features, sparse_features)`, and returns logits of shape
[rows, labels], or [rows] if the user's own does. The labels' probabilities are their sigmoid.

- `dense_features` is float32 [rows, config["num_dense"]], transformed and standardised.
- `sparse_features` is a `KeyedJaggedTensor` without weights, with a key for each of
  `config["tables"]`, in that order. Its values are rows of the tables. A feature has exactly one
  for each sample, unless its column is a list.

The built-in models are `MMoE`, and TorchRec's `DLRM`, `DLRM_DCN` and `SimpleDeepFMNN` themselves,
built with `config["arguments"]`. The last one's closing sigmoid, which has no weights, is left out,
and its last layer has an output for each label.
`Encoding.from_json(config["encoding"])` turns the rows of a file into these inputs.
"""

import os
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from tpurec.buckets import AnyPath
from tpurec.checkpoints import DamagedCheckpoint, load
from tpurec.generative import check_installed
from tpurec.modules.bags import EmbeddingBagCollection
from tpurec.training.inputs.columns.encodings import Encoding
from tpurec.training.model.models import build_network, build_trainable, table_configs
from tpurec.training.next_item import model as next_item
from tpurec.training.next_item.configs import is_semantic
from tpurec.training.notes import say
from tpurec.training.run_folder.checkpointing import load_newest
from tpurec.training.run_folder.folder import RunFolder
from tpurec.training.settings import NEXT_ITEM, task_of


@dataclass(frozen=True)
class Run:
    """The model of a run, with what it was built from.

    `model` is sharded, in eval mode, and as it was after `step`. `config` is plain JSON.
    """

    model: nn.Module
    config: dict[str, Any]
    step: int

    @property
    def encoding(self) -> Encoding:
        return Encoding.from_json(self.config["encoding"])


def open_run(directory: str | os.PathLike[str] | AnyPath) -> Run:
    """The model that the run scored or, if it has not finished, its newest whole checkpoint.

    Example:
        >>> from pathlib import Path
        >>> from tpurec.training.job import JobSettings, run_job
        >>> from tpurec.training.runs import open_run
        >>> _ = Path("ads.csv").write_text("clicked,country\\n" + "1,Peru\\n0,Chad\\n" * 10)
        >>> _ = run_job(JobSettings(data=("ads.csv",), batch_size=8, devices=2, out="run"))
        >>> run = open_run("run")
        >>> type(run.model).__name__, run.step, run.encoding.features
        ('DLRM', 2, ['country'])
    """
    folder = RunFolder(directory)
    config, result = folder.read_run()["config"], folder.read_result()
    if not folder.saved_steps():
        raise ValueError(f"The run in {folder.path} has saved no checkpoint yet; resume it.")
    model, optimizer = _build_trainable(config)
    if result is None:
        step = load_newest(folder, model, optimizer)["step"]
        say(f"The run in {folder.path} has not finished; this is its model after step {step:,}.")
    else:
        try:
            step = load(folder.checkpoint(result["model_step"]), model, optimizer)["step"]
        except DamagedCheckpoint as error:
            raise DamagedCheckpoint(f"{error} `tpurec train --resume` does so.") from None
    return Run(model.eval(), config, step)


def _build_trainable(config: dict[str, Any]) -> tuple[nn.Module, Optimizer]:
    if is_semantic(config):
        check_installed()
        from tpurec.training.semantic import task

        return task.build_trainable(config)
    build = next_item.build_trainable if task_of(config) == NEXT_ITEM else build_trainable
    return build(config, None)


def build_from_config(config: dict[str, Any]) -> nn.Module:
    """The model with new weights. A user's `module:function` is imported and called for it."""
    if is_semantic(config):
        return _build_trainable(config)[0]
    if task_of(config) == NEXT_ITEM:
        return next_item.build_network(config)
    return build_network(config, EmbeddingBagCollection(table_configs(config)))
