"""`tpurec.TrainPipelineSparseDist`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from tpurec.step.compiled import compile

_MAX_ITERATORS = 32


class TrainPipelineSparseDist:
    """A compiled step, as `tpurec.compile` makes it, with the signature of TorchRec's pipeline.

    The model returns its loss and an output. Each iterator keeps the batch that was prepared from
    it, so one may be left in mid-epoch, for an evaluation say, and taken up again. The other
    arguments tune CUDA streams and copies, and have no meaning here.

    Args:
        custom_model_fwd: called with the batch, in place of the model.

    Example:
        >>> import torch, torchrec, tpurec
        >>> class Model(torch.nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         config = torchrec.EmbeddingBagConfig(100, 8, name="ads", feature_names=["ad"])
        ...         self.tables = tpurec.EmbeddingBagCollection([config])
        ...     def forward(self, features):
        ...         scores = self.tables(features).values().sum(1)
        ...         return scores.square().mean(), scores.detach()
        >>> model = Model()
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> pipeline = tpurec.TrainPipelineSparseDist(model, optimizer, "cpu")
        >>> ids, lengths = torch.tensor([3, 7, 9]), torch.tensor([2, 1])
        >>> batches = iter([torchrec.KeyedJaggedTensor(["ad"], ids, lengths=lengths)])
        >>> pipeline.progress(batches).shape
        torch.Size([2])
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        device: torch.device | str,
        execute_all_batches: bool = True,
        apply_jit: bool = False,
        context_type: type | None = None,
        pipeline_postproc: bool = False,
        custom_model_fwd: Callable[..., object] | None = None,
        dmp_collection_sync_interval_batches: int | None = 1,
        enqueue_batch_after_forward: bool = False,
        enable_inplace_copy_batch: bool = False,
        free_features_storage_early: bool = False,
        clear_data_dist_inputs: bool = False,
        async_inplace_copy: bool = False,
    ) -> None:
        self._model, self._optimizer = model, optimizer
        if torch.device(device).type not in ("cpu", "tpu"):
            raise ValueError(f'device={device} cannot be honoured. Pass "cpu" or "tpu".')
        loss_fn = functools.partial(_loss_and_output, custom_model_fwd)
        self._step = compile(model, optimizer, loss_fn=loss_fn)
        self._runs: dict[int, Iterator[Any]] = {}

    def progress(self, dataloader_iter: Iterator[object]) -> Any:
        """Train on the next batch or, after `model.eval()`, predict. Returns the model's output.

        Raises `StopIteration` once the iterators of all processes have ended.
        """
        # A run holds its iterator, so the id is not used again while it is a key.
        run = self._runs.pop(id(dataloader_iter), None) or self._run(dataloader_iter)
        _, output = next(run)
        self._runs[id(dataloader_iter)] = run
        if len(self._runs) > _MAX_ITERATORS:
            del self._runs[next(iter(self._runs))]
        return output

    def _run(self, batches: Iterator[object]) -> Iterator[Any]:
        yield from self._step.run((batch,) for batch in batches)

    def reset(self) -> None:
        """Drop the batches that have been prepared and not run."""
        self._runs.clear()

    def attach(self, model: nn.Module | None = None, sparse_dist: bool = True) -> None:
        """Nothing to do, since the model is never rewritten."""
        if model is not None and model is not self._model:
            raise NotImplementedError("A pipeline keeps its model. Make another for this one.")

    def detach(self) -> nn.Module:
        return self._model


def _loss_and_output(
    forward: Callable[..., object] | None, model: nn.Module, batch: object
) -> tuple[torch.Tensor | None, object]:
    result = (forward or model)(batch)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            "A pipeline's model must return a pair, its loss and its output, as DLRMTrain does. "
            "For any other, use tpurec.compile."
        )
    losses, output = result
    return None if losses is None else losses.sum(0), output
