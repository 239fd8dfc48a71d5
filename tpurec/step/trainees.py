"""Works out what a step trains, and with which optimizer."""

import warnings
from dataclasses import dataclass, field

import torch
from torch.optim import Optimizer

from tpurec.compat.fields import has_hooks, in_backward_optimizers, is_fused
from tpurec.dense.optimizers import DenseUpdate
from tpurec.embeddings.optimizers import Settings
from tpurec.modules.collection import Collection
from tpurec.optim.binding import Binding, check_state_fits
from tpurec.optim.fused import fused_binding
from tpurec.optim.wrappers import Clipper, plain_optimizers, step_without_gradients
from tpurec.step.tower import Tower
from tpurec.tensors.parameter import TableParameter


@dataclass
class Trainees:
    """What a step trains: `dense` by place in its state, and `tables` by collection and name."""

    optimizer: Optimizer | None = None
    clippers: list[Clipper] = field(default_factory=list)
    dense: dict[int, DenseUpdate] = field(default_factory=dict)
    tables: dict[Collection, dict[str, Binding]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.dense or self.tables)

    def prepare_tables(self, collection: Collection) -> dict[str, Settings]:
        bindings = self.tables.get(collection, {})
        return {name: self._limited(one.parameter, one.prepare()) for name, one in bindings.items()}

    def dense_settings(self) -> list[Settings]:
        return [self._limited(one.parameter, one.settings) for one in self.dense.values()]

    def clipped_by(self, clipper: Clipper) -> tuple[tuple[int, ...], set[tuple[Collection, str]]]:
        dense = (at for at, update in self.dense.items() if _clips(clipper, update.parameter))
        return tuple(dense), {
            (collection, name)
            for collection, bindings in self.tables.items()
            for name, binding in bindings.items()
            if _clips(clipper, binding.parameter)
        }

    def commit(self) -> None:
        for update in self.dense.values():
            update.commit()
        for bindings in self.tables.values():
            for binding in bindings.values():
                binding.commit()
        step_without_gradients(self.optimizer)

    def _limited(self, parameter: torch.Tensor, settings: Settings) -> Settings:
        limits = [one.max_value for one in self.clippers if _clips(one, parameter)]
        return settings._replace(max_gradient=min([settings.max_gradient, *limits]))


def _clips(clipper: Clipper, parameter: torch.Tensor) -> bool:
    """A parameter that is stepped in backward has no gradient left by the time of clipping."""
    return parameter in clipper.parameters and not is_fused(parameter)


def clips_tables(clippers: list[Clipper]) -> bool:
    """Whether a norm takes in a table's gradient."""
    return any(
        isinstance(parameter, TableParameter) and _clips(clipper, parameter)
        for clipper in clippers
        if clipper.order is not None
        for parameter in clipper.parameters
    )


def find_trainees(
    tower: Tower,
    state: dict[str, torch.Tensor],
    optimizer: Optimizer | None,
    clippers: list[Clipper],
) -> Trainees:
    """The parameters that the loss reaches, that require a gradient and that have an optimizer."""
    owners = {
        parameter: (plain, group)
        for plain in plain_optimizers(optimizer)
        for group in plain.param_groups
        for parameter in group["params"]
    }
    trainees, orphans = Trainees(optimizer, clippers), []
    positions, sites = tower.gradient_sources
    for position, (name, parameter) in enumerate(state.items()):
        if position in positions and parameter.requires_grad:
            _check_no_hooks(name, parameter)
            in_backward = in_backward_optimizers(parameter)
            if len(in_backward) > 1:
                raise NotImplementedError(f"{name} has several optimizers in backward; attach one.")
            for attached in in_backward:
                owners[parameter] = next(plain_optimizers(attached)), attached.param_groups[0]
            if parameter in owners:
                trainees.dense[position] = DenseUpdate.prepare(parameter, *owners[parameter])
            else:
                orphans.append(name)
    for collection in dict.fromkeys(tower.sites[number].collection for number in sorted(sites)):
        for name, table in collection.table_parameters().items():
            if table.requires_grad:
                _check_no_hooks(name, table)
                binding = fused_binding(table)
                if binding is None and table in owners:
                    binding = Binding(table, *owners[table], fused=False)
                if binding is not None:
                    trainees.tables.setdefault(collection, {})[name] = binding
                else:
                    orphans.append(f"table {name}")
    check_state_fits(one for own in trainees.tables.values() for one in own.values())
    if orphans:
        warnings.warn(
            f"No optimizer holds {', '.join(orphans[:5])} ({len(orphans)} in all), so the compiled "
            "step does not train them. Add them to one, or call requires_grad_(False) on them.",
            stacklevel=4,
        )
    for parameter in owners:
        parameter.grad = None  # a step starts from zero_grad, and leaves no gradient behind
    return trainees


def _check_no_hooks(name: str, parameter: torch.Tensor) -> None:
    if has_hooks(parameter):
        raise NotImplementedError(
            f"{name} has a gradient hook, which a compiled step would not call. Remove it, or "
            "train eagerly."
        )
