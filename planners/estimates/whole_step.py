"""Adds the tower's time and the host's to that of the tables, and says what bounds the step."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tpurec.planners.estimates import Problem, costs, work_by_device
from tpurec.planners.estimates.costs import HostWork, TowerWork, Work
from tpurec.planners.estimates.memory import id_bytes, loaded_stacks
from tpurec.planners.sizing import traffic
from tpurec.planners.sizing.loads import Load
from tpurec.planners.sizing.stacks import Stack
from tpurec.planners.spec.plans import Plan
from tpurec.planners.spec.steps import StepEstimate, TowerCost, TowerEstimate, device_parts

_EXCHANGE = np.array(Work(exchanges=1, wire_bytes=1))


def tower_work(tower: TowerCost, problem: Problem) -> TowerWork:
    devices = problem.topology.num_devices

    amounts = tower.flops, tower.elements, tower.memory_bytes, tower.wire_bytes
    flops, elements, moved, gathered = (
        tower.on_device(amount, problem.batch_size, devices) for amount in amounts
    )
    return TowerWork(
        kernels=tower.kernels,
        flops=flops * (tower.passes if problem.topology.is_tpu else 1),
        elements=elements,
        # The update reads a gradient, and reads and writes a weight and its state.
        tower_bytes=moved + 3 * tower.gradient_bytes + 2 * tower.optimizer_bytes,
        all_reduce_bytes=2 * tower.gradient_bytes * (1 - 1 / devices),
        gathered_bytes=gathered * (1 - 1 / devices),
    )


def host_work(
    plan: Plan, tower: TowerCost | None, problem: Problem, stacks: Sequence[tuple[Stack, Load]] = ()
) -> HostWork:
    """Of one host, in the time of one core. A thread packs for one device, or one SparseCore."""
    topology, samples = plan.topology, problem.samples
    devices = min(topology.devices_per_host, topology.num_devices)
    work = np.array(HostWork(steps=1.0))
    for stack, load in stacks or loaded_stacks(plan.tables, topology, samples):
        work += HostWork(packed_stacks=load.passes, upload_bytes=devices * id_bytes(stack, load))
    ids = 0.0
    for placement in plan.tables:
        own = traffic.ids(placement.table, samples)
        ids, packed = ids + own, devices * own * len(placement.shards)
        if placement.engine == "sparsecore":
            threads = min(topology.cores_of_host, devices * max(1, topology.sparsecores))
            work += HostWork(sorted_ids=packed / threads)
        elif topology.num_devices > 1 and placement.sharding != "data_parallel":
            work += HostWork(bucketized_ids=packed / min(topology.cores_of_host, devices))
    inputs = (
        tower.on_device(tower.input_bytes, plan.batch_size, topology.num_devices) if tower else 0
    )
    others = (topology.num_devices - devices) * bool(tower and tower.needs_whole_batch)
    work += HostWork(
        checked_ids=(devices + others) * ids,
        upload_bytes=devices * inputs,
        network_bytes=others * (8 * ids + inputs),
    )
    return HostWork(*work.tolist())


def with_whole_step(plan: Plan, tower: TowerCost | None, problem: Problem) -> Plan:
    topology, stacks = (
        plan.topology,
        list(loaded_stacks(plan.tables, plan.topology, problem.samples)),
    )
    by_device = 1e3 * work_by_device(plan.tables, problem, stacks) * problem.prices
    exchange_ms = float(by_device[by_device.sum(axis=1).argmax()] @ _EXCHANGE)
    host = host_work(plan, tower, problem, stacks)
    host_ms = HostWork(*1e3 * np.array(host) * costs.host_prices(topology, problem.factors))
    estimate = _tower_estimate(tower, problem) if tower else None
    parts = device_parts(plan.step_ms, exchange_ms, estimate)
    on_devices, on_host = sum(parts.values()), float(sum(host_ms))
    if topology.shares_host_cores:
        total, bound_by = on_devices + on_host, _largest(parts | {"host": on_host})
    else:  # `step.run` prepares the next batch meanwhile
        total = max(on_devices, on_host)
        bound_by = "host" if on_host > on_devices else _largest(parts)
    step = StepEstimate(
        total,
        1e3 * plan.batch_size / total,
        on_host,
        exchange_ms,
        max((load.passes for _, load in stacks), default=1),
        1e3 * sum(float(problem.prices @ costs.passes_work(*own)) for own in stacks),
        bound_by,
        "",
        estimate,
    )
    return replace(plan, whole_step=replace(step, advice=_advice(plan, step, tower, host_ms)))


def _largest(parts: dict[str, float]) -> str:
    return max(parts, key=parts.__getitem__)


def _tower_estimate(tower: TowerCost, problem: Problem) -> TowerEstimate:
    devices, prices = (
        problem.topology.num_devices,
        costs.tower_prices(problem.topology, problem.factors),
    )
    ms = TowerWork(*(1e3 * np.array(tower_work(tower, problem)) * prices).tolist())
    return TowerEstimate(
        sum(ms),
        ms.all_reduce_bytes,
        ms.gathered_bytes,
        tower.on_device(tower.flops, problem.batch_size, devices),
        tower.samples,
        tower.memory(problem.batch_size, devices),
    )


def _advice(plan: Plan, step: StepEstimate, tower: TowerCost | None, host_ms: HostWork) -> str:
    engines = {placement.engine for placement in plan.tables}
    if step.bound_by == "host":
        if host_ms.steps + host_ms.packed_stacks > step.host_ms / 2:
            return "Most of that is the same for any batch, so a larger batch would help."
        if host_ms.network_bytes > step.host_ms / 4:
            return (
                "Every host reads the whole batch, since the model computes with its ids or "
                "lengths. A collection whose pooled result is all that it uses would avoid that."
            )
        return "A slice with more hosts would help, and so would fewer ids a sample."
    if step.bound_by == "tower":
        if tower and tower.passes > 1.5 and plan.topology.is_tpu:
            return (
                f"Its float32 products take {tower.passes:.2g} bfloat16 passes each, so "
                'torch.set_float32_matmul_precision("medium") would help.'
            )
        return "More devices would help, or devices with more arithmetic."
    if step.bound_by == "exchange":
        if step.tower and step.tower.gather_ms > max(step.exchange_ms, step.tower.all_reduce_ms):
            return (
                "Each device gathers the rows of all samples, as it does for a jagged tensor. "
                "Padded ids, looked up by nn.Embedding, would help."
            )
        if step.tower and step.tower.all_reduce_ms > step.exchange_ms:
            return (
                "Most of it is the all-reduce of the tower's gradients; a larger batch would help."
            )
        if "sparsecore" not in engines and plan.exchange_dtype == "float32":
            return "An exchange_dtype of bfloat16 would halve the rows that travel."
        return (
            "Narrower tables would help. If ids repeat, give their skew, since repeats stay home."
        )
    if "host" in engines:
        return "Some tables are in host RAM, so a slice with more device memory would help."
    if step.passes_ms > plan.step_ms / 5:
        return "A smaller batch for each device would spare SparseCore its passes."
    return "More devices would help, and so would fewer ids a sample."
