"""Keeps tables right inside torch's `DistributedDataParallel`, in which trainers wrap a model."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tpurec.compat.fields import is_fused
from tpurec.compat.trainers import hide_from_ddp
from tpurec.embeddings.runtime import processes
from tpurec.optim.rules import UnsupportedOptimizerError
from tpurec.tensors.parameter import TableParameter


def notice_ddp(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A hook on the registration of a submodule."""
    if not isinstance(parent, DistributedDataParallel) or name != "module" or child is None:
        return
    tables = _tables(parent, child)
    if processes.count() > 1:  # the processes share each table, and average its gradients
        hide_from_ddp(parent, tables)
    elif parent.process_group.size() == 1:
        hide_from_ddp(parent, {path: table for path, table in tables.items() if is_fused(table)})
    elif tables:  # a fused optimizer may be attached later, as in Lightning
        parent.register_forward_pre_hook(_refuse_fused_copies)


def _tables(wrapper: DistributedDataParallel, model: nn.Module) -> dict[str, TableParameter]:
    return {
        path: parameter
        for path, parameter in model.named_parameters(remove_duplicate=False)
        if isinstance(parameter, TableParameter) and path not in wrapper.parameters_to_ignore
    }


def _refuse_fused_copies(wrapper: DistributedDataParallel, _: object) -> None:
    for path, table in _tables(wrapper, wrapper.module).items():
        if is_fused(table):
            raise UnsupportedOptimizerError(
                f"Under DistributedDataParallel each process has its own copy of {path}, and its "
                "fused optimizer would let those drift apart. Call tpurec.init() before you build "
                "the model, or give the trainer one process."
            )
