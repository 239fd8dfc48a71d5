"""A step's captured towers, and the search for the one that fits a call."""

import logging
import traceback
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable

import torch
from torch import nn

from tpurec.dense.lowerings.calling import line_of
from tpurec.dense.lowerings.registry import source_line
from tpurec.modules.collection import Collection
from tpurec.modules.managed_collision.collection import ManagedCollisions
from tpurec.step.arguments import Arguments
from tpurec.step.capture import snapshot
from tpurec.step.capture.host import Host
from tpurec.step.capture.prelude import Items, Prelude, Treatment
from tpurec.step.capture.signatures import Signature, Varying
from tpurec.step.capture.tower import Tower
from tpurec.step.capture.trace import Trace

MAX_TOWERS = 32
"""Beyond these the least recent is dropped, so that memory stays flat."""

_log = logging.getLogger("tpurec")


class _Forward(nn.Module):
    """A model with its loss function, as one module."""

    def __init__(self, model: nn.Module, loss_fn: Callable[..., object] | None) -> None:
        super().__init__()
        self.model, self.loss_fn = model, loss_fn

    def forward(self, *args: object, **kwargs: object) -> object:
        if self.loss_fn is None:
            return self.model(*args, **kwargs)
        return self.loss_fn(self.model, *args, **kwargs)


class Towers:
    """The towers that a step has captured most recently."""

    def __init__(self, model: nn.Module, loss_fn: Callable[..., object] | None) -> None:
        self.model, self._forward = model, _Forward(model, loss_fn)
        self._towers = OrderedDict[Tower, Signature]()
        self._varying: dict[Hashable, Varying] = {}
        self._items: Items = {}
        self._with_integers = self._has_warned = self._has_varied = False
        self.reason: str | None = None
        """Why the last tower was captured, until a program for it takes this."""
        self._spent_because: str | None = None

    def state(self) -> dict[str, torch.Tensor]:
        return snapshot.dense_state(self._forward)

    def signature(self, arguments: Arguments) -> Signature:
        return Signature.of(
            arguments, self._varying.get(arguments.structure) if self._varying else None
        )

    def find(
        self, arguments: Arguments, signature: Signature, seed: int | None
    ) -> tuple[Tower, Host] | None:
        """One for just these sizes comes first, since it computes no padding."""
        exact = self._exact_signature(arguments) if self._varying else signature
        for wanted in (signature,) if exact == signature else (exact, signature):
            for tower, known in reversed(self._towers.items()):
                if known != wanted or tower.trace.guards.broken():
                    continue
                if not tower.prelude.failure(host := tower.prelude.host(arguments.leaves, seed)):
                    return tower, host
        return None

    def _varying_in(self, arguments: Arguments) -> Varying:
        return self._varying.get(arguments.structure, Varying({}, set())).within(arguments)

    def _exact_signature(self, arguments: Arguments) -> Signature:
        return Signature.of(arguments, self._varying_in(arguments).of_bags())

    def find_for_share(self, signature: Signature) -> Tower | None:
        """A tower for which each process can prepare its own share of the batch."""
        for tower, known in reversed(self._towers.items()):
            if known == signature and not (tower.reads_samples or tower.trace.guards.broken()):
                return tower
        return None

    def capture(
        self, arguments: Arguments, signature: Signature, seed: int | None
    ) -> tuple[Tower, Host]:
        """The model does not change here."""
        reason = self._nearest_miss(arguments, signature, seed)
        self._note_varying(arguments, signature)
        tower = self._tower(arguments, seed)
        is_plain = tower.prelude.treatment.items is None
        signature = self._exact_signature(arguments) if is_plain else self.signature(arguments)
        if tower.rounds_at is not None and not self._has_warned:
            warnings.warn(
                "The model computes in float64 with its weights"
                f"{line_of(tower.rounds_at)}, and the devices do that "
                "in float32. What follows from the arguments and buffers alone is exact, so take "
                "differences of large numbers, such as times, before the weights come in.",
                stacklevel=2,
            )
            self._has_warned = True
        self.reason = self._spent_because or reason
        self._spent_because = tower.trace.why_spent()
        if self._spent_because is None:
            self._towers[tower] = signature
            self._items |= tower.prelude.items
        if len(self._towers) > MAX_TOWERS:
            del self._towers[next(iter(self._towers))]
        return tower, tower.prelude.host(arguments.leaves, seed)

    def _note_varying(self, arguments: Arguments, signature: Signature) -> None:
        alike = {t: own for t, own in self._towers.items() if own.structure == signature.structure}
        varying = self._varying.get(arguments.structure, Varying({}, set()))
        for tower, known in alike.items():
            varying.note_bags(tower.trace.bag_arguments, known, signature)
        self._has_varied |= varying.note_sizes(list(alike.values()), signature)
        if varying.dims:
            self._varying[arguments.structure] = varying

    def widen(self, tower: Tower) -> Tower:
        """From now on, leave to the host the int64 arithmetic that it can do."""
        self._with_integers, self.reason = True, "an integer needs more than 32 bits"
        wider = Tower(tower.trace, with_integers=True)
        if tower in self._towers:
            self._towers[wider] = self._towers.pop(tower)
        return wider

    def keep(self, tower: Tower) -> None:
        """Make it the last to be dropped."""
        if tower in self._towers:
            self._towers.move_to_end(tower)

    def _nearest_miss(
        self, arguments: Arguments, signature: Signature, seed: int | None
    ) -> str | None:
        misses: list[tuple[int, str | None]] = [(3, None)]
        for tower, known in reversed(self._towers.items()):
            if known != signature:
                misses.append((2, signature.difference(known)))
            elif guard := tower.trace.guards.broken():
                misses.append((1, guard.explain()))
            else:
                misses.append(
                    (0, tower.prelude.failure(tower.prelude.host(arguments.leaves, seed)))
                )
                self._has_varied = True
        return min(misses, key=lambda miss: miss[0])[1]

    def _tower(self, arguments: Arguments, seed: int | None) -> Tower:
        for module in self.model.modules():  # brings any off the meta device
            if isinstance(module, Collection):
                module.table_parameters()
            elif isinstance(module, ManagedCollisions):
                module.mappings()
        snapshot.check_no_backward_hooks(self._forward)
        for name, tensor in (state := self.state()).items():
            is_double = tensor.dtype == torch.float64 and isinstance(tensor, nn.Parameter)
            if is_double or tensor.is_meta:
                raise TypeError(
                    f"{name.removeprefix('model.')} is {tensor.dtype} on {tensor.device}. A "
                    "compiled step needs dense weights with values, in float32 or less."
                )

        def tower(prelude: Prelude) -> Tower:
            varying = self._varying_in(arguments)
            varying = varying.of_bags() if prelude.treatment.items is None else varying
            trace = Trace(self._forward, state, *arguments, prelude, varying)
            if trace.reads_grad_mode and not torch.is_grad_enabled():
                trace = Trace(self._forward, state, *arguments, prelude.anew(), varying, False)
            return Tower(trace, self._with_integers)

        if self._has_varied:
            try:
                made = tower(Prelude(Treatment(self._items), seed))
                if not made.trace.guards.broken():  # or it may have stored a symbol
                    if made.obstacle is None or not made.prelude.has_jagged_sizes:
                        return made
                    # An obstacle fixes every symbol. With plain items the others may stay free.
                    plain = tower(Prelude(Treatment(), seed))
                    return plain if plain.obstacle is None else made
            except Exception as error:  # it may do with a number what no symbol allows
                _log.info(
                    "The model needs its sizes as plain numbers%s: %s", _line_of(error), error
                )
        try:
            return tower(prelude := Prelude(Treatment(), seed))
        except Exception as error:
            if not prelude.lengths:
                raise
            line = _line_of(error)
        # The model needs to know how many ids there are, or it fails whatever their number.
        return tower(Prelude(Treatment(fixed_at=line), seed))


def _line_of(error: BaseException) -> str:
    frames = traceback.walk_tb((error.__cause__ or error).__traceback__)
    return source_line([(frame.f_code.co_filename, line) for frame, line in frames])
