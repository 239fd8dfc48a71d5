"""Reads what TorchRec's sharders ask for: fused optimizers, constraints and compression."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn
from torchrec import optim
from torchrec.distributed.types import ModuleSharder
from torchrec.distributed.utils import emb_opt_type_to_optimizer_class

from tpurec.compat.fields import is_fused
from tpurec.compat.optimizers import apply_optimizer_in_backward, in_backward_arguments
from tpurec.compat.torchrec_settings import precision_of
from tpurec.modules.sharding.discovery import find_collections
from tpurec.optim.fused import add_fused_options
from tpurec.optim.rules import UnsupportedOptimizerError, check_supported

Sharders = Sequence[ModuleSharder] | None

_FOR_GPU_CACHES = ("cache_", "prefetch_pipeline", "multipass_prefetch_config", "gather_uvm_cache")
_AS_WE_DO = {"output_dtype": "FP32", "bounds_check_mode": "FATAL", "weight_decay_mode": "L2"}
_RATE = {"lr", "learning_rate"}
_ROWWISE_DEFAULTS = {"lr": 0.01, "eps": 1e-8}


class ShardedTable(NamedTuple):
    """A table's weight by the table's path, with the sharder of its collection, if one is given."""

    path: str
    weight: Any
    sharder: ModuleSharder

    @property
    def fused_params(self) -> Mapping[str, Any]:
        return getattr(self.sharder, "fused_params", None) or {}

    def optimizer_class(self) -> type | None:
        """That of `fused_params`, unless the table has its own. FBGEMM's default is SGD."""
        if is_fused(self.weight) or not self.fused_params:
            return None
        named = self.fused_params.get("optimizer")
        found = optim.SGD if named is None else emb_opt_type_to_optimizer_class(named)
        if found is None:
            raise UnsupportedOptimizerError(
                f"fused_params names {named}, for which tpurec has no formula. Choose another "
                "EmbOptimType, such as EXACT_ROWWISE_ADAGRAD."
            )
        check_supported(found)
        return found

    def allowed(self) -> dict[str, list[str]]:
        """Fields of `ParameterConstraints`, where the user's own sharder class narrows them."""
        fields = {}
        if _is_overridden(self.sharder, "sharding_types"):
            fields["sharding_types"] = self.sharder.sharding_types("cuda")
        if _is_overridden(self.sharder, "compute_kernels"):
            kinds = self.sharder.sharding_types("cuda")
            kernels = (k for kind in kinds for k in self.sharder.compute_kernels(kind, "cuda"))
            fields["compute_kernels"] = list(dict.fromkeys(kernels))
        return fields


def tables_with_sharders(model: nn.Module, sharders: Sharders) -> list[ShardedTable]:
    """The sharder of an outer module, such as a managed-collision one, comes first."""
    by_type = {sharder.module_type: sharder for sharder in sharders or ()}
    modules, tables = dict(model.named_modules()), []
    for path, (collection, ours) in find_collections(model).items():
        outer = type(modules[path.rpartition(".")[0]])
        sharder = by_type.get(outer, by_type.get(ours.stock_class))
        for name, table in getattr(collection, ours.tables_attribute).items():
            tables.append(ShardedTable(f"{path}.{name}" if path else name, table.weight, sharder))
    return tables


def attach_fused_params(tables: Sequence[ShardedTable]) -> None:
    """For tables that are sharded. As in TorchRec, a table's own optimizer and options win."""
    for table in tables:
        if not table.fused_params:
            continue
        given = in_backward_arguments(table.weight)[1] if is_fused(table.weight) else {}
        if optimizer_class := table.optimizer_class():
            defaults = _ROWWISE_DEFAULTS if optimizer_class is optim.RowWiseAdagrad else {}
            apply_optimizer_in_backward(optimizer_class, [table.weight], dict(defaults), False)
        add_fused_options(table.weight, dict(_options(table, given)))


def _options(table: ShardedTable, given: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    params = table.fused_params
    is_rowwise = in_backward_arguments(table.weight)[0] is optim.RowWiseAdagrad
    if is_rowwise and params.get("weight_decay") and "weight_decay_mode" not in params:
        raise UnsupportedOptimizerError(
            "FBGEMM's row-wise Adagrad ignores weight_decay unless it has a weight_decay_mode. "
            "Add WeightDecayMode.L2 to fused_params, or leave weight_decay out."
        )
    taken = {"optimizer", *given, *(_RATE if given.keys() & _RATE else ())}
    for name, value in params.items():
        if name in _AS_WE_DO:
            if getattr(value, "name", value) != _AS_WE_DO[name]:
                raise NotImplementedError(
                    f"fused_params has {name}={value}, but tpurec offers only {_AS_WE_DO[name]}. "
                    "Set that, or leave the option out."
                )
        elif name not in taken and not name.startswith(_FOR_GPU_CACHES):
            yield name, value


def exchange_dtype(sharders: Sharders) -> str:
    """What the sharders' `qcomm_codecs_registry` sends rows and gradients as."""
    found = set()
    for sharder in sharders or ():
        for codecs in (getattr(sharder, "qcomm_codecs_registry", None) or {}).values():
            found |= {precision_of(codecs.forward), precision_of(codecs.backward)}
    if len(found) > 1 or not found <= {"FP32", "BF16"}:
        raise NotImplementedError(
            f"The sharders compress their exchange to {' and '.join(sorted(found))}. tpurec sends "
            "everything as FP32 or everything as BF16: choose one, or leave "
            "qcomm_codecs_registry out."
        )
    return "bfloat16" if found == {"BF16"} else "float32"


def _is_overridden(sharder: ModuleSharder | None, method: str) -> bool:
    owner = getattr(getattr(sharder, method, None), "__module__", "torchrec")
    return owner.partition(".")[0] != "torchrec"
