"""Finds the placements with the fastest step, by the time model, that fit in memory.

Tables, a topology and constraints come in. A `Plan` goes out, or a `DoesNotFitError`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tpurec.planners.estimates import Problem, estimated_plan, make_problem
from tpurec.planners.estimates.whole_step import with_whole_step
from tpurec.planners.search import local_search
from tpurec.planners.search.assignment import Assignment, Room
from tpurec.planners.search.bounds import lower_bound
from tpurec.planners.search.options import Options, options_for
from tpurec.planners.search.reasons import check_batch, reasons, refusal
from tpurec.planners.spec.constraints import Constraint
from tpurec.planners.spec.plans import DEFAULT_BATCH_SIZE, Plan
from tpurec.planners.spec.steps import TowerCost
from tpurec.planners.spec.tables import Table
from tpurec.planners.spec.topologies import Topology

__all__ = ["DEFAULT_BATCH_SIZE", "Constraint", "search"]

MAX_TABLES = 100_000
MAX_DEVICES = 32_768

_ROUNDS = 4


def search(
    tables: Sequence[Table],
    topology: Topology,
    constraints: Mapping[str, Constraint] | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    reserved_bytes: int = 0,
    exchange_dtype: str = "float32",
    tower: TowerCost | None = None,
) -> Plan:
    """Place `tables`. `constraints` are keyed by `Table.path`. A `tower` adds to the reserve."""
    if batch_size < 1 or reserved_bytes < 0:
        raise ValueError(
            f"batch_size must be at least 1 and reserved_bytes at least 0, not {batch_size} and "
            f"{reserved_bytes}."
        )
    if len(tables) > MAX_TABLES or topology.num_devices > MAX_DEVICES:
        raise ValueError(
            f"The planner takes {MAX_TABLES:,} tables and {MAX_DEVICES:,} devices, but there are "
            f"{len(tables):,} and {topology.num_devices:,}."
        )
    Plan(topology, (), exchange_dtype=exchange_dtype)  # refuses a dtype that does not exist
    problem = make_problem(topology, batch_size, exchange_dtype)
    tower_memory = tower.memory(batch_size, topology.num_devices) if tower else None
    reserved_bytes += tower_memory.total if tower_memory else 0
    own_constraints = [(constraints or {}).get(table.path, Constraint()) for table in tables]
    options = [options_for(*pair, problem) for pair in zip(tables, own_constraints, strict=True)]

    in_hbm = [[option for option in own if not option.on_host] or own for own in options]
    assignment, plan = _best_plan(in_hbm, problem, reserved_bytes, spill=False)
    if not fits(plan) and in_hbm != options:
        assignment, plan = _best_plan(options, problem, reserved_bytes, spill=True)
    if not fits(plan):
        raise refusal(plan, tower_memory)
    check_batch(plan)
    explained = zip(plan.tables, reasons(assignment, options, own_constraints), strict=True)
    plan = replace(plan, tables=tuple(replace(one, reason=why) for one, why in explained))
    return with_whole_step(plan, tower, problem)


def fits(plan: Plan) -> bool:
    return _excess(plan) <= 0


def _excess(plan: Plan) -> int:
    topology = plan.topology
    on_host = plan.devices[0].host_bytes - topology.host_bytes if topology.host_bytes else 0
    return max(plan.hbm_bytes - topology.usable_bytes, on_host)


def _best_plan(
    options: Options, problem: Problem, reserved_bytes: int, spill: bool
) -> tuple[Assignment, Plan]:
    """The search counts only the tables' memory, as the buffers depend on the whole result.

    So where its result does not fit with them, it runs again with that much less room.
    """
    topology = problem.topology
    room = Room(topology.usable_bytes - reserved_bytes, topology.host_bytes)
    bound = lower_bound(options, problem, room)
    starts = list(local_search.starting_points(options, problem, room))
    results: list[tuple[Assignment, Plan]] = []

    def evaluate(assignment: Assignment) -> Plan:
        plan = estimated_plan(assignment.placements(), problem, reserved_bytes)
        results.append((assignment, replace(plan, lower_bound_ms=min(bound * 1e3, plan.step_ms))))
        return plan

    for _ in range(_ROUNDS):
        if spill:
            starts.append(
                local_search.bring_back(local_search.spilled(options, problem, room), options)
            )
        for start in starts:
            start.room = room
        best = min(starts, key=lambda start: start.score)
        is_hopeless = best.least_table_bytes > room.device
        improved = best if is_hopeless else local_search.improve(best, options, bound)
        improved = local_search.bring_back(improved, options)
        plan = evaluate(improved)
        if fits(plan) or is_hopeless:
            break
        beside_tables = plan.hbm_bytes - improved.table_bytes
        room = room._replace(device=min(0.99 * room.device, topology.usable_bytes - beside_tables))

    # A rule of thumb may need smaller buffers, or be a shade faster at the price of padding.
    fastest = min((plan.step_ms for _, plan in results if fits(plan)), default=float("inf"))
    for start in sorted(starts, key=lambda start: start.seconds):
        could_fit = start.table_bytes + reserved_bytes <= topology.usable_bytes
        if could_fit and start.seconds * 1e3 < fastest * (1 - 1e-9) and fits(evaluate(start)):
            break
    return min(results, key=lambda result: (max(0, _excess(result[1])), result[1].step_ms))
