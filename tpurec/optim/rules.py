"""Translates an optimizer's class and options into one of our formulas and its settings."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torchrec import optim as torchrec_optim

from tpurec.embeddings.optimizers import Settings

Options = Mapping[str, Any]

_PLAIN = (int, float, type(None), str, np.number)
"""Types of options that cannot change in place, as a tensor can."""


class UnsupportedOptimizerError(NotImplementedError):
    """An error for an optimizer, or an option of one, that tpurec has no formula for."""


@dataclass(frozen=True)
class Rule:
    """One step of an optimizer, as a formula and its settings.

    `state_keys` are torch's names for the formula's slots. `is_constant` says that the settings do
    not depend on the number of the step, and `is_lazy` that only rows with a gradient move.
    """

    formula: str
    state_keys: Mapping[Any, str]
    settings: Settings
    initial_momentum2: float = 0.0
    is_constant: bool = False
    is_lazy: bool = False

    @property
    def moves_rows_without_gradient(self) -> bool:
        decays = self.settings.l2 or self.settings.decay or self.settings.v_keep != 1
        return not self.is_lazy and ("momentum1" in self.state_keys or bool(decays))


def _sgd(options: Options, step: int) -> Rule:
    settings = Settings(lr=float(options["lr"]), l2=options.get("weight_decay", 0))
    if not options.get("momentum"):
        return Rule("sgd", {}, settings, is_constant=True)
    settings = settings._replace(
        m_keep=options["momentum"],
        m_gain=1 - options.get("dampening", 0) if step > 1 else 1,
        nesterov=options.get("nesterov", False),
    )
    return Rule("momentum", {"momentum1": "momentum_buffer"}, settings)


def _adagrad(formula: str) -> Callable[[Options, int], Rule]:
    def rule(options: Options, step: int) -> Rule:
        lr = float(options["lr"]) / (1 + (step - 1) * options.get("lr_decay", 0))
        settings = Settings(lr=lr, l2=options["weight_decay"], eps=options["eps"])
        initial = options.get("initial_accumulator_value", 0)
        return Rule(formula, {"momentum2": "sum"}, settings, initial, not options.get("lr_decay"))

    return rule


def _adam(formula: str, always_decoupled: bool = True) -> Callable[[Options, int], Rule]:
    def rule(options: Options, step: int) -> Rule:
        beta1, beta2 = map(float, options["betas"])
        decoupled = always_decoupled or options.get("decoupled_weight_decay")
        settings = Settings(
            lr=float(options["lr"]),
            l2=0 if decoupled else options["weight_decay"],
            decay=options["weight_decay"] if decoupled else 0,
            eps=options["eps"],
            m_keep=beta1,
            m_gain=1 - beta1,
            v_keep=beta2,
            v_gain=1 - beta2,
            m_correction=1 - beta1**step,
            v_correction=1 - beta2**step,
        )
        keys = {"momentum1": "exp_avg", "momentum2": "exp_avg_sq"}
        if options.get("amsgrad"):
            return Rule("amsgrad", keys | {"momentum3": "max_exp_avg_sq"}, settings)
        return Rule(formula, keys, settings)

    return rule


def _sparse_adam(options: Options, step: int) -> Rule:
    """It adds `eps` before the second moment is corrected, where Adam adds it after."""
    rule = _adam("adam")({**options, "weight_decay": 0}, step)
    eps = rule.settings.eps / rule.settings.v_correction**0.5
    return replace(rule, settings=rule.settings._replace(eps=eps), is_lazy=True)


def _rmsprop(options: Options, step: int) -> Rule:
    settings = Settings(
        lr=float(options["lr"]),
        l2=options["weight_decay"],
        eps=options["eps"],
        m_keep=options["momentum"],
        v_keep=options["alpha"],
        v_gain=1 - options["alpha"],
    )
    keys = {"momentum2": "square_avg"}
    keys |= {"momentum1": "momentum_buffer"} if options["momentum"] else {}
    if options["centered"]:
        return Rule("centered_rmsprop", keys | {"momentum3": "grad_avg"}, settings)
    return Rule("rmsprop_momentum" if options["momentum"] else "rmsprop", keys, settings)


_RULES: dict[type, Callable[[Options, int], Rule]] = {
    torch.optim.SGD: _sgd,
    torch.optim.Adagrad: _adagrad("adagrad"),
    torch.optim.Adam: _adam("adam", always_decoupled=False),
    torch.optim.AdamW: _adam("adam"),
    torch.optim.SparseAdam: _sparse_adam,
    torch.optim.RMSprop: _rmsprop,
    torchrec_optim.RowWiseAdagrad: _adagrad("rowwise_adagrad"),
    torchrec_optim.SGD: _sgd,
    torchrec_optim.Adagrad: _adagrad("adagrad"),
    torchrec_optim.Adam: _adam("adam"),
    torchrec_optim.PartialRowWiseAdam: _adam("partial_rowwise_adam"),
    torchrec_optim.LAMB: _adam("lamb"),
    torchrec_optim.PartialRowWiseLAMB: _adam("partial_rowwise_lamb"),
}

_COMMON_DEFAULTS = {"lr": 0.01, "weight_decay": 0.0}
_ADAM_DEFAULTS = _COMMON_DEFAULTS | {"eps": 1e-8, "betas": (0.9, 0.999)}

FBGEMM_DEFAULTS: dict[type, Options] = {
    torchrec_optim.SGD: _COMMON_DEFAULTS | {"momentum": 0.0},
    torchrec_optim.Adagrad: _COMMON_DEFAULTS | {"eps": 1e-8},
    torchrec_optim.Adam: _ADAM_DEFAULTS,
    torchrec_optim.PartialRowWiseAdam: _ADAM_DEFAULTS,
    torchrec_optim.LAMB: _ADAM_DEFAULTS,
    torchrec_optim.PartialRowWiseLAMB: _ADAM_DEFAULTS,
}
"""TorchRec's classes that only name an FBGEMM optimizer, and so have no defaults of their own."""


def check_supported(optimizer_class: type) -> None:
    if optimizer_class not in _RULES:
        raise UnsupportedOptimizerError(
            f"tpurec has no formula for {optimizer_class.__name__}. It has torch's SGD, Adagrad, "
            "Adam, AdamW, SparseAdam and RMSprop, and TorchRec's RowWiseAdagrad, SGD, Adagrad, "
            "Adam, PartialRowWiseAdam, LAMB and PartialRowWiseLAMB."
        )


def steps_taken(state: Mapping[str, torch.Tensor]) -> int:
    step = state.get("step")
    if step is None or getattr(step, "is_meta", False):
        return int(state.get("momentum_buffer") is not None)  # torch's SGD keeps no count
    return int(step)


def count_step(state: dict[str, torch.Tensor]) -> None:
    state["step"] += 1


def start_counting(state: dict[str, torch.Tensor]) -> None:
    if "step" not in state or getattr(state["step"], "is_meta", False):
        with torch.inference_mode(False):
            state["step"] = torch.tensor(float(steps_taken(state)), device="cpu")


def next_rule(optimizer_class: type, options: Options, state: Mapping[str, torch.Tensor]) -> Rule:
    """The rule for the step that follows `state`."""
    step, fixed = steps_taken(state) + 1, fixed_options(options)
    if fixed is None:
        return _rule(optimizer_class, options, step)
    return _shared_rule(optimizer_class, fixed, step)


def fixed_options(options: Options) -> tuple[tuple[str, Any], ...] | None:
    """A group's options as a key, unless one can change in place, as a tensor can."""
    named = {**options, "params": None}
    return tuple(named.items()) if _are_fixed(named.values()) else None


def _are_fixed(values: Iterable[object]) -> bool:
    for own in values:
        if not (isinstance(own, _PLAIN) or (isinstance(own, tuple) and _are_fixed(own))):
            return False
    return True


@functools.lru_cache(maxsize=64)
def _shared_rule(optimizer_class: type, options: tuple[tuple[str, Any], ...], step: int) -> Rule:
    """Most tables of a model have equal options."""
    return _rule(optimizer_class, dict(options), step)


def _rule(optimizer_class: type, options: Options, step: int) -> Rule:
    check_supported(optimizer_class)
    if options.get("differentiable"):
        raise UnsupportedOptimizerError("tpurec cannot differentiate through an optimizer's step.")
    rule = _RULES[optimizer_class](options, step)
    clips = options.get("gradient_clipping", "max_gradient" in options)
    settings = rule.settings._replace(
        active=1,
        sign=-1 if options.get("maximize") else 1,
        max_gradient=options.get("max_gradient", 1.0) if clips else float("inf"),
    )
    return replace(rule, settings=settings)
