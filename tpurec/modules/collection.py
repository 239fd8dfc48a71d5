"""What the pooled and the sequence collection share.

Each is TorchRec's own module, whose tables were then moved into a `TableStore`. So the
constructors and `shard` take one path, and everything but the weights stays TorchRec's.
"""

import abc
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self, TypeAlias, get_args

import torch
from torch import nn
from torchrec import (
    DataType,
    EmbeddingConfig,
    JaggedTensor,
    KeyedJaggedTensor,
    KeyedTensor,
    PoolingType,
)
from torchrec.modules.embedding_configs import BaseEmbeddingConfig
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from tpurec.compat.parameters import weights_of
from tpurec.compat.torchrec_settings import set_device
from tpurec.embeddings.batches import FeatureSpec, IdBatch, OutOfRange, Query, check_ids
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.turns import one_at_a_time
from tpurec.embeddings.store import TableStore, is_small
from tpurec.modules.lookup.autograd import look_up
from tpurec.modules.lookup.custom_op import traced_look_up
from tpurec.modules.lookup.features import read_features
from tpurec.modules.table_modules import SHARDED_CLASSES, check_table, dtype_name
from tpurec.optim.fused import FusedTableOptimizer, fused_binding
from tpurec.optim.held import drop_held_gradients
from tpurec.optim.ordinary import watch_optimizer_steps
from tpurec.planners.spec.plans import Plan
from tpurec.planners.spec.tables import Table
from tpurec.tensors.memory import is_on_device
from tpurec.tensors.parameter import TableParameter, become_table
from tpurec.tensors.sources import gathering
from tpurec.tensors.torchtpu import check_chips_are_free

Result: TypeAlias = KeyedTensor | dict[str, JaggedTensor]
"""What a pooled collection returns, or a sequence collection."""

_SHARDED = tuple(SHARDED_CLASSES.values())
_DTYPES = {DataType.FP32: "float32", DataType.FP16: "float16", DataType.BF16: "bfloat16"}


def table_of(config: BaseEmbeddingConfig) -> Table:
    """The planner's description of one of TorchRec's configs."""
    if config.data_type not in _DTYPES:
        raise TypeError(
            f"Table {config.name!r} has data_type {config.data_type.name}; train in FP32, FP16 or "
            "BF16, and quantise tpurec.unshard(model) afterwards."
        )
    if config.use_virtual_table:
        raise NotImplementedError(
            f"Table {config.name!r} has use_virtual_table=True, which tpurec does not offer. "
            "Hash its ids into num_embeddings rows."
        )
    return Table(
        config.name,
        int(config.num_embeddings),
        int(config.embedding_dim),
        pooling_factors=(1.0,) * max(1, len(config.feature_names)),
        dtype=_DTYPES[config.data_type],
        pooled=not isinstance(config, EmbeddingConfig),
    )


class Collection(abc.ABC, nn.Module):
    """The base of both collections: a module whose tables live in `store`.

    A subclass derives from TorchRec's `stock_class` too, and names where that keeps its tables'
    modules and configs. `own_attributes` are those that `unshard` removes.
    """

    stock_class: ClassVar[type[nn.Module]]
    tables_attribute: ClassVar[str]
    configs_method: ClassVar[str]
    pooled: ClassVar[bool]
    own_attributes = ("store", "query", "skipped_ids", "_on_meta", "_fused_optimizer")

    device: torch.device
    is_weighted: Callable[[], bool]
    store: TableStore
    query: Query
    skipped_ids: Counter[str]
    """How many ids `out_of_range="skip"` has left out, by the key of the output."""

    @abc.abstractmethod
    def wrap_result(
        self, values: torch.Tensor, features: KeyedJaggedTensor, counts: Sequence[int]
    ) -> Result:
        """What `forward` returns, given the query's result and each feature's number of ids."""

    @abc.abstractmethod
    def output_keys(self) -> list[str]: ...

    def _construct(
        self,
        configs: Sequence[BaseEmbeddingConfig],
        device: torch.device | str | None,
        plan: Plan | None,
        out_of_range: OutOfRange,
        **options: bool,
    ) -> None:
        """Run TorchRec's constructor with `options`, and take its tables over."""
        device = torch.device(device) if device is not None else torch.get_default_device()
        if device.type not in ("cpu", "meta", "tpu"):
            raise ValueError(
                f"device={device} cannot be honoured: tables live on JAX's devices, and the "
                'module\'s inputs and outputs on the CPU or on "tpu". Leave device out.'
            )
        tables = [table_of(config) for config in configs]
        # TorchRec draws small tables itself, so that a seed gives the same weights.
        drawn_by_stock = is_small(tables) and all(c.data_type != DataType.BF16 for c in configs)
        is_drawn = drawn_by_stock and device.type != "meta"
        stock_device = torch.device("cpu" if is_drawn else "meta")
        with torch.device("cpu"):
            self.stock_class.__init__(self, configs, device=stock_device, **options)
        self.take_over(plan, out_of_range)
        if device.type != "meta":
            self.table_parameters()
            self.to(device)

    @classmethod
    def tables_in(cls, module: nn.Module) -> list[tuple[BaseEmbeddingConfig, Any]]:
        """The config and the module of each table in a collection, ours or TorchRec's."""
        modules = getattr(module, cls.tables_attribute)
        return [(config, modules[config.name]) for config in getattr(module, cls.configs_method)()]

    @classmethod
    def describe_tables(cls, module: nn.Module) -> list[Table]:
        """The tables of a collection, ours or TorchRec's, as they are now."""
        tables = []
        for config, table in cls.tables_in(module):
            # TorchRec makes BF16 tables float16. On meta there are no values to lose.
            is_bfloat16 = table.weight.is_meta and config.data_type == DataType.BF16
            dtype = torch.bfloat16 if is_bfloat16 else table.weight.dtype
            tables.append(replace(table_of(config), dtype=dtype_name(dtype, config.name)))
        return tables

    def take_over(self, plan: Plan | None, out_of_range: OutOfRange) -> None:
        """Set up what TorchRec's constructor does not. Weights move in `table_parameters`."""
        check_choice("out_of_range", out_of_range, OutOfRange)
        check_chips_are_free()
        configs = getattr(self, self.configs_method)()
        if not configs:
            raise ValueError("A collection needs at least one table.")
        self.store = TableStore(self.describe_tables(self), plan)
        features = tuple(
            FeatureSpec(
                feature,
                config.name,
                int(config.num_embeddings),
                int(config.embedding_dim),
                mean=self.pooled and config.pooling == PoolingType.MEAN,
            )
            for config in configs
            for feature in config.feature_names
        )
        self.query = Query(features, self.pooled, out_of_range)
        self.skipped_ids = Counter()
        self._on_meta = any(parameter.is_meta for parameter in self.parameters())
        self._fused_optimizer: FusedTableOptimizer | None = None

    def table_parameters(self) -> dict[str, TableParameter]:
        """The weights by table. Any that is still torch's own, as on meta, is sharded first."""
        watch_optimizer_steps()
        modules = getattr(self, self.tables_attribute)
        if not all(type(module) in _SHARDED for module in modules.values()):
            with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"), gathering():
                self._shard_tables()
        weights = weights_of(modules, self.store.tables)
        for name, weight in weights.items():
            if not isinstance(weight, TableParameter) or weight.store is not self.store:
                raise TypeError(
                    f"The weight of table {name!r} was swapped for another, as functional_call "
                    "does. Copy the values in with load_state_dict, or use tpurec.unshard(model)."
                )
        return weights

    def _shard_tables(self) -> None:
        tables = self.describe_tables(self)
        for (config, module), table in zip(self.tables_in(self), tables, strict=True):
            if type(module) in _SHARDED:
                continue
            check_table(config, module, self.pooled)
            values = module.weight.detach()
            self.store.set_dtype(table.name, table.dtype)
            device = values.device if is_on_device(values) else torch.device("cpu")
            become_table(module.weight, self.store, table.name, device)
            module.__class__ = SHARDED_CLASSES[type(module)]
            if not values.is_meta:
                module.weight.copy_(values)
            else:
                module.reset_parameters()  # as in TorchRec, an init_fn may build on these values
                config.init_fn(module.weight)
            set_device(self, device)
        self._on_meta = False

    @property
    def plan(self) -> Plan:
        """The whole model's plan. Before the first lookup, the one that would be made now."""
        return self.store.plan()

    @property
    def fused_optimizer(self) -> FusedTableOptimizer:
        """The optimizers attached in backward, for schedulers, wrappers and state dicts."""
        bindings = {
            f"{self.tables_attribute}.{name}.weight": binding
            for name, parameter in self.table_parameters().items()
            if (binding := fused_binding(parameter)) is not None
        }
        groups = [id(binding.group) for binding in bindings.values()]
        known = self._fused_optimizer
        if known is None or list(map(id, known.param_groups)) != groups:
            known = self._fused_optimizer = FusedTableOptimizer(bindings)
        return known

    def read_batch(
        self, features: KeyedJaggedTensor, checks_range: bool = True
    ) -> tuple[IdBatch, Any, Counter[str]]:
        """The checked ids, their index in `features`, and how many will be skipped."""
        if self.is_weighted():
            for feature in self.query.features:
                if feature.mean:
                    raise NotImplementedError(
                        f"Table {feature.table!r} pools by mean, which as in TorchRec takes no "
                        "weights. Use PoolingType.SUM, and divide the weights by the bag's length."
                    )
        batch, picked = read_features(features, self.query, self.is_weighted())
        if features.values().dtype == torch.uint64 and batch.ids.min(initial=0) < 0:
            raise ValueError(
                f"The KeyedJaggedTensor has the uint64 id {int(batch.ids.min()) + 2**64}, but ids "
                "are signed. Take them modulo the table's size first, with NumPy."
            )
        found = check_ids(self.query, batch) if checks_range else {}
        skipped: Counter[str] = Counter()
        if found and self.query.out_of_range == "skip":
            keys = dict(zip(self.query.features, self.output_keys(), strict=True))
            skipped.update({keys[feature]: count for feature, count in found.items()})
        return batch, picked, skipped

    def forward(self, features: KeyedJaggedTensor) -> Result:
        return self.look_up(features)

    def look_up(self, features: KeyedJaggedTensor) -> Result:
        """All of `forward`. A compiled step replaces this, and so keeps a subclass's own."""
        features = maybe_td_to_kjt(features, None)
        if not isinstance(features, KeyedJaggedTensor):
            raise TypeError(
                f"Expected a KeyedJaggedTensor, got {type(features).__name__}. To trace the model "
                "with torch.fx, trace tpurec.unshard(model)."
            )
        if torch.compiler.is_dynamo_compiling():
            return traced_look_up(self, features)
        return self._look_up_eagerly(features)

    @torch.compiler.disable
    def _look_up_eagerly(self, features: KeyedJaggedTensor) -> Result:
        if self._on_meta and features.values().is_meta:
            return self.stock_class.forward(self, features)
        values, counts = self.look_up_rows(features)
        return self.wrap_result(values, features, counts)

    @one_at_a_time
    def look_up_rows(self, features: KeyedJaggedTensor) -> tuple[torch.Tensor, list[int]]:
        """The query's result and, for sequences, each feature's number of ids."""
        tables, store, query = self.table_parameters(), self.store, self.query
        checks = query.out_of_range == "skip" or processes.count() > 1  # else the lookup does
        with processes.before_exchange():
            batch, picked, skipped = self.read_batch(features, checks)
        weights = features.weights()[picked] if self.is_weighted() else None
        values = look_up(store, tables, query, batch, features.values(), weights, checks)
        if skipped:
            self.skipped_ids.update(skipped)
        return values, [] if self.pooled else batch.id_counts.tolist()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        if self._on_meta and not fn(torch.empty(0, device="meta")).is_meta:  # to_empty
            self.table_parameters()
        super()._apply(fn, recurse)
        set_device(self, next(self.parameters()).device)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.table_parameters()  # on meta, torch would drop the values
        drop_held_gradients(self)
        super()._load_from_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_fused_optimizer": None}

    def __prepare_scriptable__(self) -> None:
        raise TypeError("TorchScript cannot hold sharded tables. Script tpurec.unshard(model).")


def check_choice(name: str, value: str, literal: object) -> None:
    """Refuse an argument that is not one of the values of its `Literal` type."""
    if value not in get_args(literal):
        raise ValueError(f"{name} is {value!r}; choose from {get_args(literal)}.")
