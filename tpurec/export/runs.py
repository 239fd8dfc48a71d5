"""Exports the model that `tpurec train` has left in a folder."""

import os
from typing import Any

import torch
from torch import nn
from torchrec import KeyedJaggedTensor

from tpurec.export import outputs
from tpurec.export.items import item_files
from tpurec.export.litert import check_installed, save_litert
from tpurec.export.writing import Pieces, write_folder
from tpurec.training.next_item.configs import TABLE, catalogue_of, is_semantic
from tpurec.training.run_folder.folder import RunFolder
from tpurec.training.runs import Run, open_run
from tpurec.training.settings import MODELS, NEXT_ITEM, RANKING, check_task, task_of

MODEL_TYPE = "tpurec-run"


def names_code(config: dict[str, Any]) -> bool:
    """Whether building a run's model imports a function of the user's."""
    return task_of(config) != NEXT_ITEM and config.get("model") not in MODELS


def export_safetensors(
    directory: str | os.PathLike[str], path: str, quantize: str | None, overwrite: bool
) -> None:
    outputs.check_free(outputs.locate(path), True, overwrite)
    if outputs.locate(path) == RunFolder(directory).path.resolve():
        raise ValueError(f"{path} is the run's own folder. Export to another.")
    if quantize:
        _check_ranks(directory, f"--quantize {quantize}")
    run, beside = open_run(directory), dict[str, Pieces]()
    config = {"model_type": MODEL_TYPE, **run.config}
    if is_semantic(config):
        from tpurec.export.semantic import semantic_files

        config, beside = semantic_files(run.model, config)
    elif task_of(config) == NEXT_ITEM:
        table = run.model.get_parameter(f"{TABLE}.weight")
        beside = item_files(table, catalogue_of(config).ids)
    write_folder(run.model, path, config, quantize, overwrite, beside)


def export_litert(
    directory: str | os.PathLike[str],
    path: str,
    quantize: str | None,
    overwrite: bool,
    batch_size: int,
    bag_size: int,
) -> dict[str, list[int]]:
    """Returns the shapes of the file's inputs."""
    _check_ranks(directory, "--format litert")
    check_installed()
    outputs.check_free(outputs.locate(path), False, overwrite)
    run = open_run(directory)
    example = _example(run, batch_size, bag_size)
    return save_litert(
        _Scorer(run), path, example, config=run.config, quantize=quantize, overwrite=overwrite
    )


def _check_ranks(directory: str | os.PathLike[str], option: str) -> None:
    folder = RunFolder(directory)
    advice = f"{option} is only for ranking models. Export it to a folder, without that."
    check_task(folder.read_run()["config"], RANKING, folder.path, advice)


class _Scorer(nn.Module):
    """A run's model, with named outputs."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.model, outputs = run.model, run.encoding.columns.outputs
        self._names = list(zip(outputs("probability"), outputs("logit"), strict=True))

    def forward(self, dense_features: torch.Tensor, sparse: object) -> dict[str, torch.Tensor]:
        logits = self.model(dense_features, sparse).reshape(-1, len(self._names))
        named: dict[str, torch.Tensor] = {}
        for (probability, logit), own in zip(self._names, logits.unbind(1), strict=True):
            named |= {probability: own.sigmoid(), logit: own}
        return named


def _example(run: Run, rows: int, bag_size: int) -> tuple[torch.Tensor, KeyedJaggedTensor]:
    """Random rows with full bags. Only a list column has more than one id."""
    random, encoding = torch.Generator().manual_seed(0), run.encoding
    sizes = [bag_size if column.separator else 1 for column in encoding.columns.sparse] or [1]
    ids = [
        torch.randint(table, (rows * size,), generator=random)
        for table, size in zip(encoding.table_sizes, sizes, strict=True)
    ]
    lengths = torch.tensor(sizes).repeat_interleave(rows)
    dense = torch.randn(rows, encoding.num_dense, generator=random)
    return dense, KeyedJaggedTensor(encoding.features, torch.cat(ids), lengths=lengths)
