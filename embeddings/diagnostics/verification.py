"""Compiles a plan's lookups and updates from shapes alone, to learn what memory they take."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from tpurec.embeddings.batches import query_of
from tpurec.embeddings.lookup.layout import TableLayout
from tpurec.embeddings.optimizers import Settings
from tpurec.embeddings.runtime.mesh import Devices, by_rows, lower, make_mesh, replicated, sharded
from tpurec.embeddings.runtime.offline import describe_tpu
from tpurec.planners.estimates.memory import by_collection
from tpurec.planners.sizing.loads import expected_load, result_rows
from tpurec.planners.spec.buffers import samples_per_device
from tpurec.planners.spec.plans import Plan


def verify(plan: Plan, devices: Devices | None = None) -> Plan:
    """`plan` with the compiler's figure for a device's memory, to which the reserve is added.

    Args:
        devices: to compile for. By default libtpu's description of the plan's slice, offline.
    """
    try:
        compiled = lower_tables(plan, devices or describe_tpu(plan.topology.name)).compile()
    except jax.errors.JaxRuntimeError as error:
        raise ValueError(f"The compiler refuses the plan: {str(error)[:600]}") from error
    return replace(plan, verified_bytes=device_bytes(compiled) + plan.memory.reserved)


def device_bytes(compiled: Any) -> int:
    """Not `peak_memory_in_bytes`, which leaves out SparseCore's scratch."""
    memory = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + results + memory.temp_size_in_bytes


def lower_tables(plan: Plan, devices: Devices) -> jax.stages.Lowered:
    """A step without its tower: all lookups, and then all updates from gradients that are given.

    The buffers have the sizes that the plan expects for its batch.
    """
    mesh = make_mesh(devices)
    if mesh.size != plan.topology.num_devices:
        raise ValueError(
            f"The plan is for {plan.topology.num_devices} devices, but {plan.topology.name} has "
            f"{mesh.size}. Name the slice that the topology describes."
        )
    device_samples = samples_per_device(plan.batch_size, mesh.size)
    parts, arrays, buffers, gradients, settings = [], [], [], [], []
    for tables in by_collection(plan.tables).values():
        layout = TableLayout(plan, tables.values(), mesh)
        samples = result_rows(tables, device_samples)
        router = layout.router(query_of(list(tables.values())))
        update, by_stack = layout.plan_update(dict.fromkeys(tables, Settings(active=1)))
        parts.append((layout, router, samples, update))
        arrays.append(layout.describe())
        loads = (expected_load(engine.stack, tables, device_samples) for engine in layout.engines)
        buffers.append({n: layout.engines[n].describe_buffers(own) for n, own in enumerate(loads)})
        gradients.append(
            jax.ShapeDtypeStruct((mesh.size * samples, router.query.width), np.float32)
        )
        settings.append(by_stack)

    def step(arrays: Any, buffers: Any, gradients: Any, settings: Any) -> object:
        lookups = zip(parts, arrays, buffers, strict=True)
        done = [router.forward(own, ids, size) for (_, router, size, _), own, ids in lookups]
        results, ids = [one[0] for one in done], [one[1] for one in done]
        # Here the tower would stand, which no update can overtake.
        ids, results, gradients = jax.lax.optimization_barrier((ids, results, gradients))
        updated = [
            layout.trace_update(
                update, arrays[n], [(ids[n], router.split(gradients[n]))], settings[n]
            )
            for n, (layout, router, _, update) in enumerate(parts)
        ]
        return updated, results

    placements, split = [layout.placements() for layout, *_ in parts], sharded(mesh)
    matrix = by_rows(split, 2)  # as a tower has it
    program = jax.jit(
        step,
        in_shardings=(placements, split, matrix, replicated(mesh)),
        out_shardings=(placements, matrix),
        donate_argnums=0,
    )
    return lower(program, mesh, arrays, buffers, gradients, settings)
