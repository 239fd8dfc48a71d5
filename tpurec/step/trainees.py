"""Works out what a step trains, and with which optimizer."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch

from tpurec.dense.optimizers import DenseUpdate, plain_optimizers
from tpurec.modules.collection import Collection
from tpurec.optim.binding import Binding
from tpurec.optim.fused import fused_binding
from tpurec.step.tower import Tower


@dataclass
class Trainees:
    """`dense` is keyed by place in the tower's state, and `tables` by collection and name."""

    dense: dict[int, DenseUpdate] = field(default_factory=dict)
    tables: dict[Collection, dict[str, Binding]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.dense or self.tables)

    def commit(self) -> None:
        for update in self.dense.values():
            update.commit()
        for bindings in self.tables.values():
            for binding in bindings.values():
                binding.commit()


def find_trainees(tower: Tower, state: dict[str, torch.Tensor], optimizer: Any) -> Trainees:
    """The parameters that the loss reaches, that require a gradient and that have an optimizer."""
    owners = {
        parameter: (plain, group)
        for plain in plain_optimizers(optimizer)
        for group in plain.param_groups
        for parameter in group["params"]
    }
    trainees, orphans = Trainees(), []
    positions, sites = tower.gradient_sources
    for position, (name, parameter) in enumerate(state.items()):
        if position in positions and parameter.requires_grad:
            _check_no_hooks(name, parameter)
            in_backward = getattr(parameter, "_in_backward_optimizers", ())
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
    if parameter._backward_hooks:
        raise NotImplementedError(
            f"{name} has a gradient hook, which a compiled step would not call. Remove it, or "
            "train eagerly."
        )
