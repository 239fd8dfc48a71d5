"""Reads the optimizer wrappers of Lightning and accelerate, for a compiled step."""

from typing import Any

from tpurec.compat.trainers import (
    LIGHTNING,
    is_accelerated,
    is_lightning,
    lightning_trainer,
    package_of,
)
from tpurec.optim.rules import UnsupportedOptimizerError


def is_trainers_wrapper(optimizer: object) -> bool:
    """Whether it is a wrapper of either, which has the real optimizer in `.optimizer`."""
    return is_lightning(type(optimizer)) or is_accelerated(type(optimizer))


def check_trainer(wrapper: Any) -> None:
    """Refuse what the trainer would do between backward and the update."""
    if is_lightning(type(wrapper)):
        trainer = lightning_trainer(wrapper)
        scaler, processes = getattr(trainer.precision_plugin, "scaler", None), trainer.world_size
        for owner in (trainer.lightning_module, *trainer.callbacks):
            if package_of(owner.on_before_optimizer_step) not in LIGHTNING:
                raise UnsupportedOptimizerError(
                    f"{type(owner).__name__}.on_before_optimizer_step would see no gradients in a "
                    "compiled step. Remove it. To clip, pass max_grad_norm=, and read the norm "
                    "from step.grad_norm."
                )
    else:
        scaler, processes = wrapper.scaler, wrapper.accelerator_state.num_processes
    if scaler is not None:
        raise UnsupportedOptimizerError(
            "A compiled step does not scale its loss, as the trainer's GradScaler expects. Use "
            "bf16 mixed precision, which needs none."
        )
    if processes > 1:
        raise UnsupportedOptimizerError(
            f"The trainer runs {processes} processes, and a compiled step would bypass its "
            "averaging of gradients. Give it one process, in which tpurec uses all devices, or "
            "write the loop yourself after tpurec.init()."
        )


def check_accumulation(optimizer: Any, updates: bool) -> None:
    """accelerate's wrapper decides which batches end in an update, and the step must agree."""
    if is_accelerated(type(optimizer)) and optimizer.gradient_state.sync_gradients != updates:
        trainer, step = ("accumulate", "update") if updates else ("update", "accumulate")
        raise ValueError(
            f"At this batch the trainer would {trainer}, but the compiled step would {step}. Pass "
            "its gradient_accumulation_steps to tpurec.compile as accumulate=, and make the "
            "number of batches in an epoch a multiple of that. In a loop of your own, call the "
            "step inside accelerator.accumulate(model)."
        )
