"""Finds the embedding collections in a model."""

from typing import TypeAlias

from torch import nn
from torchrec.distributed.types import ShardedModule
from torchrec.modules import embedding_modules
from torchrec.modules.itep_modules import GenericITEPModule
from torchrec.modules.mc_modules import ManagedCollisionCollection

from tpurec.compat.managed_collision import collisions_of
from tpurec.modules.bags import EmbeddingBagCollection
from tpurec.modules.collection import Collection
from tpurec.modules.embeddings import Converted, TableGroup
from tpurec.modules.managed_collision.collection import find_wrappers
from tpurec.modules.sequences import EmbeddingCollection
from tpurec.planners.spec.tables import group_name

TableOwner: TypeAlias = Collection | TableGroup
"""What holds a `TableStore`."""

_OURS = {ours.stock_class: ours for ours in (EmbeddingBagCollection, EmbeddingCollection)}
_SPARSE = (
    embedding_modules.EmbeddingBagCollectionInterface,
    embedding_modules.EmbeddingCollectionInterface,
    GenericITEPModule,
    ShardedModule,
)


def find_collections(model: nn.Module) -> dict[str, tuple[nn.Module, type[Collection]]]:
    """Each collection, ours or TorchRec's, by its path, with the class that it has when sharded."""
    found: dict[str, tuple[nn.Module, type[Collection]]] = {}
    wrapped = [collisions_of(wrapper) for wrapper in find_wrappers(model).values()]
    for path, module in model.named_modules():
        if isinstance(module, Collection):
            found[path] = module, type(module)
        elif type(module) in _OURS:
            found[path] = module, _OURS[type(module)]
        elif isinstance(module, ManagedCollisionCollection) and module not in wrapped:
            raise NotImplementedError(
                f"{path or 'The model'} is a ManagedCollisionCollection on its own, so tpurec "
                "cannot tell whose rows it evicts. Put it and its tables in a "
                "ManagedCollisionEmbeddingBagCollection or ManagedCollisionEmbeddingCollection."
            )
        elif isinstance(module, _SPARSE):
            raise NotImplementedError(
                f"{path or 'The model'} is a {type(module).__name__}, which tpurec cannot shard. "
                "Use TorchRec's plain EmbeddingBagCollection or EmbeddingCollection, or derive "
                "your class from tpurec's."
            )
    return found


def our_collections(model: nn.Module) -> dict[str, TableOwner]:
    """Each by the name that its tables have as their `collection`."""
    found: dict[TableOwner, str] = {}
    for path, module in model.named_modules():
        if isinstance(module, Collection):
            found[module] = path
        elif isinstance(module, Converted):
            # The model may have become part of another, or hold a copy of one of its modules.
            name, own = module.weight.table, path or "weight"
            is_named = module.table_group.goes_by_paths and f".{own}".endswith(f".{name}")
            key = group_name(name, own.removesuffix(name)) if is_named else path
            found.setdefault(module.table_group, key)
    return {path: owner for owner, path in found.items()}
