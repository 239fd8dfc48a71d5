"""Recognises the objects and the calls of other libraries' trainers, without importing those."""

import inspect
from collections.abc import Container, Mapping
from typing import Any

LIGHTNING = frozenset({"lightning", "pytorch_lightning"})
HUGGING_FACE = frozenset({"accelerate", "huggingface_hub", "safetensors", "transformers"})


def package_of(thing: object) -> str:
    """The top-level package in which a class or a function was defined."""
    return (getattr(thing, "__module__", None) or "").partition(".")[0]


def is_lightning(kind: type) -> bool:
    """Whether it is one of the classes that Lightning makes up for its optimizer wrappers."""
    base = kind.__bases__[0]
    return base.__name__ == "LightningOptimizer" and package_of(base) in LIGHTNING


def is_accelerated(kind: type) -> bool:
    """Whether it is accelerate's wrapper. Its subclasses are for DeepSpeed and Megatron."""
    return kind.__name__ == "AcceleratedOptimizer" and package_of(kind) == "accelerate"


def lightning_trainer(optimizer: Any) -> Any:
    return optimizer._strategy.lightning_module.trainer


def hide_from_ddp(wrapper: Any, parameters: Mapping[str, Any]) -> None:
    """Make a `DistributedDataParallel` ignore these, at the time when it is given its module."""
    wrapper.parameters_to_ignore |= {*parameters, *(f".{name}" for name in parameters)}
    hidden = set(parameters.values())
    wrapper._module_parameters = [p for p in wrapper._module_parameters if p not in hidden]


def calling_package(passed_over: Container[str] = ("tpurec",)) -> str:
    """The top-level package of the nearest caller that is in none of these."""
    frame = inspect.currentframe()
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in passed_over:
            return package
        frame = frame.f_back
    return ""
