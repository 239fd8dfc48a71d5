"""Counts a captured tower for the planner, by tracing its gradient as a step's program does."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import AbstractDevice
from torch.optim import Optimizer

from tpurec.compat.fields import in_backward_optimizers
from tpurec.dense import counting
from tpurec.dense.counting import Counts, Input
from tpurec.dense.randomness import key_of
from tpurec.embeddings.runtime.mesh import make_mesh
from tpurec.embeddings.runtime.mesh import platform as platform_of
from tpurec.optim.rules import next_rule
from tpurec.optim.wrappers import plain_optimizers
from tpurec.planners.spec.steps import Amount, TowerCost
from tpurec.step.capture.host import Host
from tpurec.step.capture.tower import Tower
from tpurec.tensors.conversion import jax_dtype, to_numpy

_log = logging.getLogger("tpurec")

_PASSES = {"highest": 6, "high": 3, "medium": 1}
"""The bfloat16 products that a TPU makes of a float32 one, by torch's precision."""


class Gradient(NamedTuple):
    """A tower's forward and backward alone, with its operands, by name or position.

    `function` takes the `learned` operands and the `others`, and returns its results and the
    gradients of the former. The operands that the host knows are arrays, and the rest shapes.
    """

    function: Callable[[Any, Any], Any]
    learned: dict[str, Any]
    others: dict[str, Any]


def gradient_of(tower: Tower, host: Host, platform: str) -> Gradient:
    """For one device of `platform`. If the first result is no loss, its sum stands for one."""
    if tower.trace.ranked:
        raise NotImplementedError(
            "The planner cannot count a tower that calls top_k. Give it the model that trains."
        )
    counts, trace = tower.prelude.counts(host), tower.trace
    graph = tower.graph_for(counts, None)
    mesh = make_mesh((AbstractDevice(platform, None, platform),))
    trained = {id(x) for x in tower.reached.values() if x.requires_grad}
    learned: dict[str, Any] = {}
    others: dict[str, Any] = {**tower.packed_numbers(counts), "seed": np.zeros(2, np.uint32)}
    others["loss scale"] = np.float32(1)  # so that all of backward follows from the batch
    for at, x in enumerate(tower.state):
        shape = jax.ShapeDtypeStruct(x.shape, jax_dtype(x.dtype))
        (learned if id(x) in trained else others)[f"state {at}"] = shape
    tensors = [leaf for leaf in host.leaves if isinstance(leaf, torch.Tensor)]
    for at, (tensor, size) in enumerate(zip(tensors, tower.argument_shapes, strict=True)):
        others[f"argument {at}"] = None if size is None else to_numpy(tensor)
    shipped = tower.shipped(host)
    for name, size in graph.external_shapes.items():
        if name in shipped:
            array = to_numpy(shipped[name])
            others[name] = np.zeros(size, array.dtype)
            others[name][tuple(map(slice, array.shape))] = array
        else:
            learns = name in trace.learning_wholes
            learns |= name in trace.rows and trace.rows[name].site in tower.learning
            (learned if learns else others)[name] = jax.ShapeDtypeStruct(size, np.float32)

    def forward(learned: dict[str, Any], others: dict[str, Any]) -> tuple[jax.Array, object]:
        given = learned | others
        inputs = [given[f"state {at}"] for at in range(len(tower.state))]
        inputs += [given[f"argument {at}"] for at in range(len(tensors))]
        key = key_of(given["seed"]) if graph.is_random else None
        sizes = tower.unpacked_numbers(given)
        results, holds = graph.checked([*inputs, None], given, key, sizes, mesh)
        first = next((own for own in results[:1] if own is not None), jnp.zeros(()))
        return first.astype(np.float32).sum() * given["loss scale"], (results, holds)

    def function(learned: dict[str, Any], others: dict[str, Any]) -> object:
        gradients, results = jax.grad(forward, has_aux=True)(learned, others)
        return results, gradients

    return Gradient(function, learned, others)


def count_tower(
    tower: Tower,
    host: Host,
    platform: str,
    state_bytes: Callable[[torch.Tensor], int],
    doubled: tuple[Tower, Host] | None = None,
) -> TowerCost:
    """`state_bytes` gives the size of a trained parameter's optimizer state.

    `doubled` is the capture of the same batch with each sample twice.
    """
    function, learned, others = gradient_of(tower, host, platform)
    operands = [(name, own[name]) for own in (learned, others) for name in sorted(own)]
    operands = [(name, x) for name, x in operands if x is not None]
    inputs = [
        Input(_growth(name, tower.trace.wholes), x if isinstance(x, np.ndarray) else None)
        for name, x in operands
    ]
    samples, traced = batch_size_of(tower, host), jax.make_jaxpr(function)(learned, others)
    twice = None
    if doubled:
        function, *its_operands = gradient_of(*doubled, platform)
        twice = jax.make_jaxpr(function)(*its_operands)
    counts = Counts(traced, inputs, range(len(learned)), samples, platform == "cpu", twice)
    trained = [x for at, x in enumerate(tower.state) if f"state {at}" in learned]
    more_passes = _PASSES[torch.get_float32_matmul_precision()] - 1
    return TowerCost(
        samples,
        weight_bytes=sum(x.nbytes for x in tower.trace.state.values()),
        gradient_bytes=sum(x.nbytes for x in trained),
        optimizer_bytes=sum(map(state_bytes, trained)),
        peaks=counts.peaks,
        flops=Amount(*counts.flops.tolist()),
        passes=float(1 + more_passes * counts.float32_flops.sum() / max(1, counts.flops.sum())),
        elements=Amount(*counts.elements.tolist()),
        memory_bytes=Amount(*counts.memory_bytes.tolist()),
        kernels=counts.kernels,
        wire_bytes=Amount(*counts.wire_bytes.tolist()),
        input_bytes=Amount(*counts.input_bytes.tolist()),
        needs_whole_batch=tower.reads_samples,
        is_measured=counts.is_measured,
    )


def _growth(name: str, wholes: Mapping[str, object]) -> int:
    if name.startswith("state ") or name in ("seed", "whole numbers", "other numbers"):
        return counting.REPLICATED
    return counting.SHARDED if name in wholes else counting.BY_SAMPLE


def batch_size_of(tower: Tower, host: Host) -> int:
    """That of a `KeyedJaggedTensor`, or else the commonest length of the tensors.

    Of several, it is the least. A length of 1 counts only if there is no other.
    """
    lengths = Counter[int]()
    for at, leaf in enumerate(host.leaves):
        if not isinstance(leaf, torch.Tensor):
            return max(1, leaf.stride())
        if leaf.dim() and len(leaf) and at not in tower.trace.bag_arguments:
            lengths[len(leaf)] += 1
    return min(lengths, key=lambda length: (length == 1, -lengths[length], length), default=1)


def reserve_for(tower: Tower, host: Host, optimizer: Optimizer | None) -> None:
    """Have the plans of a tower's tables leave room for it to train."""
    if not tower.collections:
        return
    where = platform_of(tower.collections[0].store.mesh)
    attached = (own for x in tower.state for own in in_backward_optimizers(x))
    try:
        slots = {
            id(parameter): len(next_rule(type(plain), group, {}).state_keys)
            for own in (optimizer, *attached)
            for plain in plain_optimizers(own)
            for group in plain.param_groups
            for parameter in group["params"]
        }
        cost = count_tower(tower, host, where, lambda x: slots.get(id(x), 0) * x.nbytes)
    except Exception as error:  # the step reports a fault of the model's, in its turn
        _log.info("The tower was not counted, so its plan leaves out activations: %s", error)
        return
    for model_plan in dict.fromkeys(own.store.model_plan for own in tower.collections):
        model_plan.reserve_for(cost)
