"""Gradients that a compiled step holds between calls, which must not outlive a rollback."""

import abc
import weakref
from collections.abc import Sequence

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

_holders = weakref.WeakSet["HeldGradients"]()


class HeldGradients(abc.ABC):
    """A holder of gradients. Loading into `model`, or into tables that it trains, drops them.

    `trained` are the parameters that the gradients are for.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = next(model.modules())  # which a wrapper loads into
        self.trained: Sequence[Tensor] = ()
        self._hook: RemovableHandle | None = None

    @abc.abstractmethod
    def drop(self) -> None: ...

    def _set_holding(self, is_holding: bool) -> None:
        """The hook is there only meanwhile, so that copies of the model seldom take it along."""
        if is_holding and self._hook is None:
            _holders.add(self)
            self._hook = self._model.register_load_state_dict_post_hook(drop_held_gradients)
        elif not is_holding and self._hook is not None:
            _holders.discard(self)
            self._hook.remove()
            self._hook = None


def drop_held_gradients(loaded: nn.Module, *_: object) -> None:
    for holder in list(_holders):
        if not set(map(id, holder.trained)).isdisjoint(map(id, loaded.parameters())):
            holder.drop()
