"""Zero-collision ids: TorchRec's mappings from raw ids to rows, in front of sharded tables.

TorchRec's wrapper stays as it is. Only its `ManagedCollisionCollection` is taken over.
"""

from collections.abc import Callable, Mapping
from typing import Literal, Self

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torchrec import KeyedJaggedTensor
from torchrec.modules.mc_modules import ManagedCollisionCollection, MCHManagedCollisionModule
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from tpurec.compat import managed_collision as mch
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.turns import one_at_a_time
from tpurec.modules.collection import Collection
from tpurec.modules.managed_collision import eviction, index
from tpurec.modules.managed_collision.remap import Remapping

OnEviction = Literal["reset", "keep"]

Ids = dict[str, list[torch.Tensor]]


class ManagedCollisions(ManagedCollisionCollection):
    """A `ManagedCollisionCollection` in front of sharded tables.

    It keeps the mappings on the host and alike in all processes, and resets evicted rows.
    """

    own_attributes = ("collection", "seed", "on_eviction", "silent")

    collection: Collection
    seed: int
    on_eviction: OnEviction
    silent: bool
    """Whether autograd is kept from noticing that rows were reset."""

    def mappings(self) -> dict[str, MCHManagedCollisionModule]:
        """The modules by table. Mappings and tables that are still on meta get values first."""
        modules = mch.mappings_of(self)
        for name, module in modules.items():
            mch.bring_to_host(module)
            index.attach(module, name)
        self.collection.table_parameters()
        eviction.watch_steps()
        return modules

    @torch.compiler.disable
    @one_at_a_time
    def forward(
        self, features: KeyedJaggedTensor, mutate_miss_lengths: bool = True
    ) -> KeyedJaggedTensor:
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
        modules = mch.mappings_of(self).items()
        progress = {name: (mch.batches_seen(m), m.training) for name, m in modules}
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
            state |= {f"{name}.{key}": x for key, x in mch.hidden_state(module).items()}
        return state

    def load_checkpoint_state(self, state: Mapping[str, torch.Tensor]) -> None:
        self.seed = int(state["seed"])
        for name, module in self.mappings().items():
            own = {
                k.rpartition(".")[2]: x for k, x in state.items() if k.rpartition(".")[0] == name
            }
            if own:  # a load that is not strict may leave a mapping out
                with torch.inference_mode(False):
                    mch.load_hidden_state(module, own)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """The buffers stay on the host, wherever the model goes."""
        if not fn(torch.empty(0, device=self.collection.device)).is_meta:  # as after to_empty
            self.mappings()
        return self

    def _load_from_state_dict(self, *args: object, **kwargs: object) -> None:
        self.mappings()  # on meta, torch would drop the values
        super()._load_from_state_dict(*args, **kwargs)


def find_wrappers(model: nn.Module) -> dict[str, mch.Wrapper]:
    """TorchRec's managed-collision collections in `model`, each checked, by path."""
    found = {path: m for path, m in model.named_modules() if isinstance(m, mch.Wrapper)}
    for path, wrapper in found.items():
        _check(mch.collisions_of(wrapper), path or "The model")
    if len({id(mch.collisions_of(wrapper)) for wrapper in found.values()}) < len(found):
        raise NotImplementedError(
            f"Some of {list(found)} share a ManagedCollisionCollection, whose evictions would "
            "reach one of them only. Give each its own."
        )
    return found


def _check(collisions: ManagedCollisionCollection, holder: str) -> None:
    if type(collisions) not in (ManagedCollisionCollection, ManagedCollisions):
        raise NotImplementedError(
            f"{holder} has a {type(collisions).__name__}, whose behaviour tpurec would lose. Use "
            "TorchRec's plain ManagedCollisionCollection."
        )
    mch.check_mappings(collisions, holder)


def take_over(wrapper: mch.Wrapper, collection: Collection) -> ManagedCollisions:
    """Turn the wrapper's `ManagedCollisionCollection` into ours, in front of `collection`."""
    collisions = mch.collisions_of(wrapper)
    if not isinstance(collisions, ManagedCollisions):
        collisions.__class__ = ManagedCollisions
        # Not drawn, so that the weights made later stay those that TorchRec would make.
        collisions.seed, collisions.on_eviction = torch.initial_seed() % 2**32, "reset"
    collisions.silent = mch.allows_in_place_update(wrapper)
    vars(collisions)["collection"] = collection  # the wrapper's submodule, and not a second time
    return collisions


def our_collisions(model: nn.Module) -> list[ManagedCollisions]:
    return [module for module in model.modules() if isinstance(module, ManagedCollisions)]


def _take_over_when_wrapped(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """TorchRec's wrapper around one of our collections needs no call of `shard`."""
    if isinstance(parent, mch.Wrapper) and name == mch.TABLES and isinstance(child, Collection):
        collisions = mch.collisions_of(parent)
        _check(collisions, f"The {type(parent).__name__}")
        if getattr(collisions, "collection", child) not in (child, getattr(parent, name, None)):
            raise NotImplementedError(
                "This ManagedCollisionCollection already serves another collection, and its "
                "evictions would reach one of them only. Give each its own."
            )
        take_over(parent, child)


register_module_module_registration_hook(_take_over_when_wrapped)
