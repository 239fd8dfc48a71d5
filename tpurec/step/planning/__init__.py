"""`tpurec.plan`, which can count the tower as well as the tables, and the trials that time both.

It is here because it captures the model as a compiled step does.
"""

from collections.abc import Callable, Iterable, Mapping

from torch import nn
from torchrec.distributed.planner.types import ParameterConstraints
from torchrec.modules.embedding_configs import BaseEmbeddingConfig

from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.mesh import make_mesh, topology_of
from tpurec.modules.sharding.choosing import Embeddings
from tpurec.modules.sharding.planning import formula_of, list_tables, plan_listed
from tpurec.planners.files.table_lists import TableList
from tpurec.planners.spec.plans import Plan
from tpurec.planners.spec.tables import OPTIMIZER_STATE
from tpurec.planners.spec.topologies import Topology, slice_topology
from tpurec.step.planning.examples import Example
from tpurec.step.program.cost import batch_size_of


def plan(
    tables: Iterable[BaseEmbeddingConfig] | nn.Module | TableList,
    topology: str | Topology | None = None,
    constraints: Mapping[str, ParameterConstraints] | None = None,
    *,
    batch_size: int | None = None,
    optimizer: str | type | None = None,
    reserved_bytes: int | None = None,
    exchange_dtype: str = "float32",
    embeddings: Embeddings = None,
    example_batch: object = None,
    loss_fn: Callable[..., object] | None = None,
    dense_optimizer: str | type | None = None,
) -> Plan:
    """Place tables on devices.

    Args:
        tables: TorchRec's configs, or a module that holds collections or embeddings.
        topology: a slice such as "v5p-32", or a `Topology`. By default, the devices present.
        constraints: by table name, or by `path.name` where collections share a name.
        batch_size: the global one. By default the example batches of all processes, or else 512.
        optimizer: a name such as "rowwise_adagrad", or an optimizer class, whose state is to be
            counted. By default, each table's in-backward optimizer, or else SGD.
        reserved_bytes: memory to leave on each device, beyond a tower that is counted. Without an
            example batch, the default is four times the size of a module's other parameters.
        exchange_dtype: "bfloat16" halves the rows and gradients that the tensorcore and host
            engines exchange, and rounds them.
        embeddings: which `nn.Embedding` and `nn.EmbeddingBag` modules to place, as in `shard`.
        example_batch: the module's argument, or a tuple of them, for any number of samples. The
            tower is then counted, and the pooling factors are measured.
        loss_fn: captured in place of the module, as in `compile`.
        dense_optimizer: the tower's, given as `optimizer` is. By default Adam.

    Example:
        >>> import torchrec, tpurec
        >>> configs = [torchrec.EmbeddingBagConfig(1000, 8, name="ads")]
        >>> only = torchrec.distributed.planner.ParameterConstraints(sharding_types=["row_wise"])
        >>> made = tpurec.plan(configs, "v5e-4", {"ads": only}, optimizer="rowwise_adagrad")
        >>> [(placement.table.name, placement.sharding) for placement in made.tables]
        [('ads', 'row_wise')]
    """
    if isinstance(topology, str):
        topology = slice_topology(topology)
    if example_batch is None:
        if loss_fn is not None or dense_optimizer is not None:
            raise ValueError(
                "loss_fn and dense_optimizer describe a tower; give example_batch too."
            )
        listed = tables if isinstance(tables, TableList) else list_tables(tables, embeddings)
    else:
        shares, topology = (
            1 if topology else processes.count(),
            topology or topology_of(make_mesh()),
        )
        options = loss_fn, dense_optimizer, embeddings, batch_size, shares
        listed = list_step(tables, example_batch, topology, *options)
    return plan_listed(
        listed, topology, constraints, batch_size, optimizer, reserved_bytes, exchange_dtype
    )


def list_step(
    model: object,
    batch: object,
    topology: Topology | None,
    loss_fn: Callable[..., object] | None = None,
    dense_optimizer: str | type | None = None,
    embeddings: Embeddings = None,
    batch_size: int | None = None,
    shares: int = 1,
) -> TableList:
    """A model's tables and its tower. Without a topology, that is counted for TPUs.

    Without a `batch_size`, the example is one of so many `shares` of the batch.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"An example batch goes with a module, not with a {type(model).__name__}.")
    name = formula_of(dense_optimizer) if isinstance(dense_optimizer, type) else dense_optimizer
    if name is not None and name not in OPTIMIZER_STATE:
        raise ValueError(f"dense_optimizer is {name!r}; choose from {', '.join(OPTIMIZER_STATE)}.")
    example = Example(model, batch, loss_fn, embeddings)
    if batch_size is None and shares > 1:
        batch_size = shares * batch_size_of(example.tower, example.host)
    return example.table_list(platform_for(topology), name or "adam", batch_size)


def platform_for(topology: Topology | None) -> str:
    return "cpu" if topology and topology.shares_host_cores else "tpu"
