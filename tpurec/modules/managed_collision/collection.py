"""Zero-collision ids: TorchRec's mappings from raw ids to rows, in front of sharded tables.

TorchRec's wrapper stays as it is. Only its `ManagedCollisionCollection` is taken over.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torchrec import KeyedJaggedTensor
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection
from torchrec.modules.mc_modules import ManagedCollisionCollection, MCHManagedCollisionModule
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from tpurec.embeddings.runtime import processes
from tpurec.modules.collection import Collection
from tpurec.modules.managed_collision import eviction, mappings
from tpurec.modules.managed_collision.remap import Remapping

OnEviction = Literal["reset", "keep"]

Ids = dict[str, list[torch.Tensor]]


class ManagedCollisions(ManagedCollisionCollection):
    """Keeps the mappings on the host and alike in all processes, and resets evicted rows."""

    own_attributes = ("collection", "seed", "on_eviction", "silent")

    collection: Collection
    seed: int
    on_eviction: OnEviction
    silent: bool
    """Whether autograd is kept from noticing that rows were reset."""

    def mappings(self) -> dict[str, Any]:
        """The modules by table. Any that is still on meta gets its buffers first."""
        modules = dict(self._managed_collision_modules.items())
        for module in modules.values():
            mappings.bring_to_host(module)
        for table in self.collection.table_parameters().values():
            eviction.watch(table)
        return modules

    @torch.compiler.disable
    def forward(self, features: KeyedJaggedTensor, mutate_miss_lengths: bool = True) -> Any:
        """`mutate_miss_lengths` means nothing to these mappings, as in TorchRec."""
        features = maybe_td_to_kjt(features, None)
        remapping = Remapping(self, features, is_share=True)
        remapping.apply()
        return remapping.features.to(features.device())

    def agree(self) -> None:
        """Check that all processes' mappings have come equally far, and share one seed."""
        self.exchange({})

    def exchange(self, ids: Ids) -> list[Ids]:
        """Every process's `ids`, in the exchange by which they `agree`."""
        if processes.count() == 1:
            return [ids]
        modules = self._managed_collision_modules.items()
        progress = {name: (mappings.batches_seen(m), m.training) for name, m in modules}
        arrays = {name: [part.numpy() for part in parts] for name, parts in ids.items()}
        messages = processes.gather("map raw ids to rows", (self.seed, progress, arrays))
        what = "whether their id mappings train, or how many batches those have seen"
        processes.refuse_unequal([theirs for _, theirs, _ in messages], what)
        self.seed = messages[0][0]
        return [
            {name: list(map(torch.from_numpy, parts)) for name, parts in theirs.items()}
            for *_, theirs in messages
        ]

    def checkpoint_state(self) -> dict[str, torch.Tensor]:
        """What `tpurec.save` must keep beyond `state_dict`."""
        state = {"seed": torch.tensor([self.seed])}
        for name, module in self.mappings().items():
            state |= {f"{name}.{key}": x for key, x in mappings.hidden_state(module).items()}
        return state

    def load_checkpoint_state(self, state: Mapping[str, torch.Tensor]) -> None:
        self.seed = int(state["seed"])
        for name, module in self.mappings().items():
            own = {k.removeprefix(f"{name}."): x for k, x in state.items() if k != "seed"}
            with torch.inference_mode(False):
                mappings.load_hidden_state(module, own)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """The buffers stay on the host, wherever the model goes."""
        if not fn(torch.empty(0, device=self.collection.device)).is_meta:  # as after to_empty
            self.mappings()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.mappings()  # on meta, torch would drop the values
        super()._load_from_state_dict(*args, **kwargs)


def find_wrappers(model: nn.Module) -> dict[str, Any]:
    """TorchRec's managed-collision collections in `model`, each checked, by path."""
    kind = BaseManagedCollisionEmbeddingCollection
    found = {path: m for path, m in model.named_modules() if isinstance(m, kind)}
    for path, wrapper in found.items():
        _check(wrapper._managed_collision_collection, path or "The model")
    if len({id(wrapper._managed_collision_collection) for wrapper in found.values()}) < len(found):
        raise NotImplementedError(
            f"Some of {list(found)} share a ManagedCollisionCollection, whose evictions would "
            "reach one of them only. Give each its own."
        )
    return found


def _check(collisions: Any, holder: str) -> None:
    modules, tables = collisions._managed_collision_modules, collisions._table_to_features
    if type(collisions) not in (ManagedCollisionCollection, ManagedCollisions):
        raise NotImplementedError(
            f"{holder} has a {type(collisions).__name__}, whose behaviour tpurec would lose. Use "
            "TorchRec's plain ManagedCollisionCollection."
        )
    for name, module in modules.items():
        if type(module) is not MCHManagedCollisionModule or module._output_global_offset:
            raise NotImplementedError(
                f"{holder} maps the ids of table {name!r} with a {type(module).__name__} that "
                "tpurec cannot run. Use a plain MCHManagedCollisionModule, with no "
                "output_global_offset. (HashZch modules insert ids on CUDA only.)"
            )
    if list(modules) != list(tables) or len(set(modules.values())) < len(modules):
        raise ValueError(
            f"{holder} has managed-collision modules for {list(modules)}, which TorchRec pairs by "
            f"position with the tables {list(tables)}. Give each table its own, in that order."
        )
    readers = Counter(feature for features in tables.values() for feature in features)
    if shared := [feature for feature, count in readers.items() if count > 1]:
        raise ValueError(
            f"{holder} looks up feature {shared[0]!r} in several tables, and TorchRec would give "
            "them all the rows of one mapping. Give each table a copy under another name."
        )
    if not all(tables.values()):
        raise ValueError(f"{holder} has a table without feature_names. Name its features.")


def take_over(wrapper: Any, collection: Collection) -> ManagedCollisions:
    collisions = wrapper._managed_collision_collection
    if not isinstance(collisions, ManagedCollisions):
        collisions.__class__ = ManagedCollisions
        # Not drawn, so that the weights made later stay those that TorchRec would make.
        collisions.seed, collisions.on_eviction = torch.initial_seed() % 2**32, "reset"
    collisions.silent = wrapper._allow_in_place_embed_weight_update
    vars(collisions)["collection"] = collection  # the wrapper's submodule, and not a second time
    return collisions


def our_collisions(model: nn.Module) -> list[ManagedCollisions]:
    return [module for module in model.modules() if isinstance(module, ManagedCollisions)]


def _take_over_when_wrapped(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """TorchRec's wrapper around one of our collections needs no call of `shard`."""
    is_wrapper = isinstance(parent, BaseManagedCollisionEmbeddingCollection)
    if is_wrapper and name == "_embedding_module" and isinstance(child, Collection):
        collisions = parent._managed_collision_collection
        _check(collisions, f"The {type(parent).__name__}")
        if getattr(collisions, "collection", child) not in (child, parent._modules.get(name)):
            raise NotImplementedError(
                "This ManagedCollisionCollection already serves another collection, and its "
                "evictions would reach one of them only. Give each its own."
            )
        take_over(parent, child)


register_module_module_registration_hook(_take_over_when_wrapped)
