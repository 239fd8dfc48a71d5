"""Reads TorchRec's and trainers' optimizer wrappers, for a step that does their work itself."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

from torch.optim import Optimizer
from torchrec.optim.clipping import GradientClippingOptimizer
from torchrec.optim.fused import EmptyFusedOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper, OptimizerWrapper
from torchrec.optim.warmup import WarmupOptimizer

from tpurec.compat.hooks import GLOBAL_STEP_HOOKS, has_own_step, step_hooks
from tpurec.compat.optimizers import wrapped
from tpurec.compat.torchrec_settings import Clipper, clipper_of, not_clipping
from tpurec.compat.trainers import is_lightning
from tpurec.optim.fused import FusedTableOptimizer
from tpurec.optim.rules import FBGEMM_DEFAULTS, UnsupportedOptimizerError, check_supported
from tpurec.optim.trainers import check_trainer, is_trainers_wrapper

_WRAPPERS = (GradientClippingOptimizer, KeyedOptimizerWrapper, OptimizerWrapper, WarmupOptimizer)
_NOT_STEPPED = (CombinedOptimizer, *_WRAPPERS, FusedTableOptimizer, EmptyFusedOptimizer)


def unwrapped(optimizer: Optimizer | None) -> Iterator[Optimizer]:
    """`optimizer`, and all the optimizers inside it."""
    if optimizer is None:
        return
    yield optimizer
    if isinstance(optimizer, CombinedOptimizer) and type(optimizer) is CombinedOptimizer:
        for _, inner in optimizer.optimizers:
            yield from unwrapped(inner)
    elif type(optimizer) in _WRAPPERS:
        yield from unwrapped(wrapped(optimizer))
    elif is_trainers_wrapper(optimizer):
        yield from unwrapped(optimizer.optimizer)  # type: ignore[attr-defined]


def plain_optimizers(optimizer: Optimizer | None) -> Iterator[Optimizer]:
    """The torch optimizers inside the wrappers."""
    for part in unwrapped(optimizer):
        if is_trainers_wrapper(part):
            check_trainer(part)
        elif type(part) not in _NOT_STEPPED:
            if isinstance(getattr(part, "optimizer", None), Optimizer):
                raise UnsupportedOptimizerError(
                    f"A compiled step would not run what {type(part).__name__} adds to the "
                    "optimizer that it wraps. Pass that one, its .optimizer."
                )
            check_supported(type(part))
            if (
                type(part) in FBGEMM_DEFAULTS
                or step_hooks(part)[0]
                or foreign(GLOBAL_STEP_HOOKS[0])
            ):
                raise UnsupportedOptimizerError(
                    f"This {type(part).__name__} has a step pre-hook, its own or a global one, "
                    "which would see no gradients in a compiled step, or it works only in "
                    "backward. Pass a plain torch optimizer; to clip, pass max_grad_norm= too."
                )
            yield part


def _clipping_wrappers(optimizer: Optimizer | None) -> list[GradientClippingOptimizer]:
    return [part for part in unwrapped(optimizer) if type(part) is GradientClippingOptimizer]


def clippers(optimizer: Optimizer | None, max_grad_norm: float | None) -> list[Clipper]:
    """The limits on a step's gradients, in the order in which they apply."""
    found = []
    if max_grad_norm is not None:
        groups = (group for plain in plain_optimizers(optimizer) for group in plain.param_groups)
        found.append(Clipper(frozenset(p for g in groups for p in g["params"]), 2, max_grad_norm))
    found += map(clipper_of, _clipping_wrappers(optimizer))
    for position, clipper in enumerate(found):
        later = found[position + 1 :]
        if clipper.max_value < float("inf") and any(
            other.order is not None and other.parameters & clipper.parameters for other in later
        ):
            raise UnsupportedOptimizerError(
                "A compiled step cannot take the norm of gradients that were clipped by value. "
                "Put the wrapper that clips by norm outermost."
            )
    return found


def foreign(hooks: Mapping[int, Callable[..., object]] | None) -> bool:
    """Whether any of the hooks is not tpurec's own."""
    homes = (getattr(hook, "__module__", None) or "" for hook in (hooks or {}).values())
    return not all(home.startswith("tpurec.") for home in homes)


def does_more_than_update(optimizer: Optimizer | None) -> bool:
    """Whether `step_without_gradients` would have any effect."""
    counting = (GradientClippingOptimizer, WarmupOptimizer)
    return any(
        type(part) in counting
        or is_lightning(type(part))  # which counts `global_step`
        or has_own_step(part)
        or step_hooks(part)[1]
        or foreign(GLOBAL_STEP_HOOKS[1])
        for part in unwrapped(optimizer)
    )


def step_without_gradients(optimizer: Optimizer | None) -> None:
    """Advance warm-up and counters, and run post-hooks, for an update that is already done."""
    with contextlib.ExitStack() as patches:
        for wrapper in _clipping_wrappers(optimizer):  # torch cannot clip an empty list
            patches.enter_context(not_clipping(wrapper))
        if optimizer is not None:
            optimizer.step()
