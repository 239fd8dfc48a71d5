"""Works out what a step trains and with which optimizer, once, and watches that it stays so."""

import functools
import itertools
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterable
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torchrec.optim.clipping import GradientClippingOptimizer

from tpurec.compat.fields import has_hooks, in_backward_optimizers, is_fused
from tpurec.compat.hooks import GLOBAL_STEP_HOOKS, TENSOR_HOOKS, gradient_hooks, step_hooks
from tpurec.compat.optimizers import mark_stepped
from tpurec.compat.torchrec_settings import Clipper, clipping_settings
from tpurec.dense.optimizers import dense_state
from tpurec.dense.residence import Resident
from tpurec.embeddings.lookup.layout import TableLayout, UpdatePlan
from tpurec.embeddings.lookup.router import ByStack
from tpurec.embeddings.optimizers import Settings
from tpurec.modules.sharding.discovery import TableOwner
from tpurec.optim import rules, wrappers
from tpurec.optim.binding import Binding, check_state_fits
from tpurec.optim.fused import fused_binding
from tpurec.step.call.settings import Member, SettingsReader, StepCounts, StepSettings
from tpurec.step.capture.tower import Tower
from tpurec.step.program.program import DenseFormula
from tpurec.step.watch import Watch

_Owners = dict[torch.Tensor, tuple[Optimizer, dict[str, Any]]]

_OF_PARAMETERS = list(map(attrgetter, ("requires_grad", *TENSOR_HOOKS)))
_OF_OPTIMIZERS = list(map(attrgetter, ("param_groups", "state")))


class Trainees:
    """The parameters that a loss reaches, that require a gradient and that have an optimizer.

    Finding them changes nothing and asks no other process. `prepare` does both.
    """

    def __init__(
        self,
        tower: Tower | None = None,
        optimizer: Optimizer | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self.optimizer, self.clippers = optimizer, wrappers.clippers(optimizer, max_grad_norm)
        self.dense: list[Member] = []
        self.tables: dict[TableOwner, list[Member]] = {}
        self._reached: list[torch.Tensor] = []
        self._orphans: list[str] = []
        self._owners: _Owners = {
            parameter: (plain, group)
            for plain in wrappers.plain_optimizers(optimizer)
            for group in plain.param_groups
            for parameter in group["params"]
        }
        if tower is not None:
            self._find(tower)
        self.members = [*self.dense, *(one for own in self.tables.values() for one in own)]
        self.parameters = [member.parameter for member in self.members]
        self._watch: Watch | None = None
        self._splits = weakref.WeakKeyDictionary[Tower, tuple[tuple[DenseFormula, ...], Resident]]()
        self._plans: dict[TableOwner, tuple[object, UpdatePlan, ByStack[np.ndarray]]] = {}
        self.clipped_by = functools.cache(self._clipped_by)

    def __bool__(self) -> bool:
        return bool(self.members)

    def _find(self, tower: Tower) -> None:
        tower.check_ranking()
        for name, parameter in tower.reached.items():
            if self._trains(name, parameter):
                in_backward = in_backward_optimizers(parameter)
                if len(in_backward) > 1:
                    raise NotImplementedError(
                        f"{name} has several optimizers in backward; attach one."
                    )
                for attached in in_backward:
                    plain = next(wrappers.plain_optimizers(attached))
                    self._owners[parameter] = plain, attached.param_groups[0]
                if parameter in self._owners:
                    self.dense.append(self._member(parameter, *self._owners[parameter]))
                else:
                    self._orphans.append(name)
        for collection, tables in tower.reached_tables.items():
            for name, table in tables.items():
                if not self._trains(name, table):
                    continue
                fused = fused_binding(table)
                if owner := (fused.optimizer, fused.group) if fused else self._owners.get(table):
                    member = self._member(table, *owner)._replace(table=name, fused=bool(fused))
                    self.tables.setdefault(collection, []).append(member)
                else:
                    self._orphans.append(f"table {name}")

    def _trains(self, name: str, parameter: torch.Tensor) -> bool:
        self._reached.append(parameter)
        if parameter.requires_grad and (
            has_hooks(parameter) or wrappers.foreign(gradient_hooks(parameter)[1])
        ):
            raise NotImplementedError(
                f"{name} has a gradient hook, which a compiled step would not call. Remove it, or "
                "train eagerly."
            )
        if parameter.requires_grad and parameter.dtype.is_complex:
            raise NotImplementedError(
                f"{name} is complex, and a compiled step trains real parameters only. Hold its "
                "two parts in a last dimension, and call torch.view_as_complex in forward."
            )
        return parameter.requires_grad

    def _member(self, parameter: torch.Tensor, optimizer: Optimizer, group: Any) -> Member:
        limits = [one.max_value for one in self.clippers if _clips(one, parameter)]
        return Member(parameter, optimizer, group, max_value=min(limits, default=np.inf))

    def settings(self) -> StepSettings | None:
        """Those of the next step. None unless it is prepared, and all is as it was then."""
        return self._reader.read() if self._watch and self._watch.holds() else None

    def prepare(self) -> StepSettings:
        """Put the tables' optimizer state on the shards, and make that of the dense parameters."""
        tables: list[Any] = self.members[len(self.dense) :]
        bindings = [Binding(one.parameter, one.optimizer, one.group, one.fused) for one in tables]
        check_state_fits(bindings)
        if self._orphans:
            warnings.warn(
                f"No optimizer holds {', '.join(self._orphans[:5])} ({len(self._orphans)} in all), "
                "so the compiled step does not train them. Add them to one, or call "
                "requires_grad_(False) on them.",
                stacklevel=2,
            )
        for binding in bindings:
            binding.check_resumed()
            binding.prepare()
        self._formulas: list[tuple[str, tuple[str, ...]]] = []
        self._new_state: list[tuple[Member, dict[str, Any]]] = []
        tensors = [tensor for member in self.dense for tensor in self._prepare_dense(member)]
        self.resident, self._tables = Resident(tensors), [one.parameter for one in tables]
        self._is_marked = False
        self._clear_gradients()
        return self._arm()

    def _prepare_dense(self, member: Member) -> list[torch.Tensor]:
        """State that the optimizer lacks is given to it only when the step is taken."""
        rule = member.rule()
        if rule.is_lazy:
            raise rules.UnsupportedOptimizerError(
                "SparseAdam trains only tables: embeddings that are sharded, or have sparse=True. "
                f"Give the parameter of shape {tuple(member.parameter.shape)} to another optimizer."
            )
        slots = dense_state(member.parameter, member.state, rule)
        self._formulas.append((rule.formula, ("weight", *slots)))
        state = dict(member.state)
        if "momentum2" in slots:  # torch's SGD keeps no count
            rules.start_counting(state)
        state |= {key: slots[slot] for slot, key in rule.state_keys.items()}
        if any(value is not member.state.get(key) for key, value in state.items()):
            self._new_state.append((member, state))
        return [member.parameter, *slots.values()]

    def _clear_gradients(self) -> None:
        """A step starts from `zero_grad`, and leaves no gradient behind."""
        for parameter in self._owners:
            parameter.grad = None

    def _arm(self) -> StepSettings:
        new = {id(member.parameter): state for member, state in self._new_state}
        self._counts = StepCounts([new.get(id(m.parameter), m.state) for m in self.members])
        self._reader, watch = SettingsReader(self.members, self._counts), Watch()
        self._watch_parameters(watch)
        self._watch_optimizers(watch)
        pointers = functools.partial(_pointers, self._counts.tensors)
        watch.equal(pointers, pointers())
        self._watch, settings = watch, self._reader.read()
        assert settings is not None
        return settings

    def _watch_parameters(self, watch: Watch) -> None:
        for read in _OF_PARAMETERS:
            watch.each(read, self._reached)
        watch.each(attrgetter("grad"), (x for x in self._reached if not is_fused(x)))
        watch.dicts(own for x in self._reached for own in gradient_hooks(x) if own is not None)
        for parameter in self._reached:
            watch.within(vars(parameter)).each(in_backward_optimizers, [parameter])
        watch.items(*(in_backward_optimizers(x) for x in self._reached if is_fused(x)))
        watch.dicts(table.slot_owners for table in self._tables)
        watch.dicts(collection.store.tables for collection in self.tables)

    def _watch_optimizers(self, watch: Watch) -> None:
        stepping = list(dict.fromkeys(member.optimizer for member in self.members))
        given = list(wrappers.unwrapped(self.optimizer))
        plain = list(wrappers.plain_optimizers(self.optimizer))
        watched = dict.fromkeys([*stepping, *plain])
        for one, read in itertools.product(watched, _OF_OPTIMIZERS):
            watch.within(vars(one)).each(read, [one])
        states = (member.state for member in self.members if member.state)
        watch.dicts([*(one.state for one in stepping), *states, *GLOBAL_STEP_HOOKS])
        watch.items(*(one.param_groups for one in watched))
        attached = (member.optimizer for member in self.dense if is_fused(member.parameter))
        watch.dicts(hooks for one in (*given, *attached) for hooks in step_hooks(one))
        reached = set(map(id, self._reached))
        for group in (group for one in plain for group in one.param_groups):
            held = group["params"]
            watch.within(group).each(itemgetter("params"), [group])
            watch.equal(held.__len__, len(held))
            places = (at for at, x in enumerate(held) if self._orphans or id(x) in reached)
            watch.each(held.__getitem__, places)
        for wrapper in (one for one in given if isinstance(one, GradientClippingOptimizer)):
            watch.equal(functools.partial(clipping_settings, wrapper), clipping_settings(wrapper))

    @functools.cached_property
    def digest(self) -> int:
        """Equal in processes that train the same things in the same way."""
        trains = set(map(id, self.parameters))
        limits = [(one.order, one.max_norm, len(one.parameters)) for one in self.clippers]
        formulas = [(member.rule().formula, member.fused) for member in self.members]
        return zlib.crc32(
            repr(([id(x) in trains for x in self._reached], limits, formulas)).encode()
        )

    @functools.cached_property
    def clips_tables(self) -> bool:
        """Whether a norm takes in a table's gradient."""
        norms = (number for number, one in enumerate(self.clippers) if one.order is not None)
        return any(self.clipped_by(number)[1] for number in norms)

    def place_of(self, parameter: torch.Tensor) -> int | None:
        """Its position among the members."""
        return next((at for at, own in enumerate(self.parameters) if own is parameter), None)

    def check_lookups(self, tower: Tower) -> None:
        """Where only the devices know the ids, every row gets a gradient, if only of zeros."""
        for member in self.members if tower.trace.searched else ():
            line, rule = tower.trace.searched.get(id(member.parameter)), member.rule()
            if line is not None and (
                rule.is_lazy or (member.fused and rule.moves_rows_without_gradient)
            ):
                raise NotImplementedError(
                    f"Table {member.table!r} is looked up by ids that depend on "
                    f"weights{line}, so a compiled step cannot tell its optimizer which rows to "
                    "move. Pass the ids as an argument, or use SGD or Adagrad without momentum "
                    "and decay."
                )

    def split(self, tower: Tower) -> tuple[tuple[DenseFormula, ...], Resident]:
        """How the tower's trained state is stepped, and the rest of its state."""
        if tower not in self._splits:
            positions = [tower.positions[id(member.parameter)] for member in self.dense]
            formulas = map(lambda at, own: DenseFormula(at, *own), positions, self._formulas)
            fixed = [x for at, x in enumerate(tower.state) if at not in positions]
            self._splits[tower] = tuple(formulas), Resident(fixed)
        return self._splits[tower]

    def plan_update(
        self, collection: TableOwner, layout: TableLayout, settings: StepSettings, tied: set[int]
    ) -> tuple[UpdatePlan, ByStack[np.ndarray]]:
        """`layout.plan_update`, which is asked again only if the settings' pattern changes.

        It leaves out the members in `tied`, which are updated whole.
        """
        known = self._plans.get(collection)
        if known is None or known[0] != (layout, settings.pattern, tied):
            places = {id(member.parameter): at for at, member in enumerate(self.members)}
            own = {str(m.table): places[id(m.parameter)] for m in self.tables.get(collection, ())}
            own = {name: at for name, at in own.items() if at not in tied}
            by_table = {name: Settings(*settings.rows[at].tolist()) for name, at in own.items()}
            plan, _ = layout.plan_update(by_table)
            rows = {
                number: np.array(
                    [own.get(p.table, -1) for p in layout.engines[number].stack.pieces]
                )
                for number in plan.stacks
            }
            known = self._plans[collection] = (layout, settings.pattern, tied), plan, rows
        return known[1], {number: settings.rows[own] for number, own in known[2].items()}

    def _clipped_by(self, number: int) -> tuple[list[int], set[tuple[TableOwner, str | None]]]:
        """The dense members that a clipper takes in, by index, and its tables."""
        clipper = self.clippers[number]
        return [at for at, one in enumerate(self.dense) if _clips(clipper, one.parameter)], {
            (collection, member.table)
            for collection, members in self.tables.items()
            for member in members
            if _clips(clipper, member.parameter)
        }

    def count_step(self, undoers: list[Callable[[], None]]) -> None:
        """Record that the step was taken. What takes that back is added to `undoers`."""
        self._counts.count()
        undoers.append(self._counts.take_back)
        torch.autograd.graph.increment_version(self._tables)
        for member, new in self._new_state:
            undoers.append(functools.partial(_put_state, member, dict(member.state)))
            _put_state(member, new)
        if not self._is_marked:
            attached = (m.optimizer for m in self.members if m.table)
            for optimizer in (*attached, *wrappers.unwrapped(self.optimizer)):
                mark_stepped(optimizer)
            self._is_marked = True

    def steps_optimizer(self) -> bool:
        """Whether `optimizer.step()` has more to do than the program does, such as a warm-up."""
        return bool(self) and wrappers.does_more_than_update(self.optimizer)

    def step_optimizer(self) -> None:
        self._clear_gradients()
        wrappers.step_without_gradients(self.optimizer)


def _put_state(member: Member, state: dict[str, Any]) -> None:
    own = member.optimizer.state[member.parameter]
    own.clear()
    own.update(state)
    if not state:
        del member.optimizer.state[member.parameter]


def _pointers(tensors: Iterable[torch.Tensor]) -> list[int]:
    return list(map(torch.Tensor.data_ptr, tensors))


def _clips(clipper: Clipper, parameter: torch.Tensor) -> bool:
    """A parameter that is stepped in backward has no gradient left by the time of clipping."""
    return parameter in clipper.parameters and not is_fused(parameter)
