"""Tells the user why a table went where it did, or why no plan fits."""

from collections.abc import Iterator, Sequence

from tpurec.planners.estimates.memory import loaded_stacks
from tpurec.planners.search.assignment import Assignment, Choice
from tpurec.planners.search.options import Option, Options
from tpurec.planners.sizing import traffic
from tpurec.planners.spec.buffers import MAX_BUFFER_ENTRIES, samples_per_device
from tpurec.planners.spec.constraints import Constraint
from tpurec.planners.spec.plans import DoesNotFitError, Plan
from tpurec.planners.spec.report import format_bytes, largest_tables
from tpurec.planners.spec.sparsecore import MAX_CALL_ROWS
from tpurec.planners.spec.steps import TowerMemory


def refusal(plan: Plan, tower: TowerMemory | None = None) -> DoesNotFitError:
    topology, host_bytes = plan.topology, plan.devices[0].host_bytes
    message = (
        f"The plan needs {format_bytes(plan.hbm_bytes)} on each device, but a device of "
        f"{topology.name} has {format_bytes(topology.hbm_bytes)}"
    )
    if topology.headroom_bytes:
        message += f", of which a plan may take {format_bytes(topology.usable_bytes)}"
    if host_bytes and topology.host_bytes:
        message += (
            f". That is with {format_bytes(host_bytes)} a device on the host, which has room for "
            f"{format_bytes(topology.host_bytes)}"
        )
    if plan.tables:
        largest = max(plan.tables, key=lambda placement: placement.table.nbytes)
        message += (
            f". The largest table is {largest.table.path!r}: {format_bytes(largest.table.nbytes)} "
            f"with its optimizer state, placed {largest.sharding}"
        )
    if tower:
        message += (
            f". The tower takes {format_bytes(tower.total)}, of which "
            f"{format_bytes(tower.activations)} are activations"
        )
    batch_bytes = plan.memory.buffers + plan.memory.scratch + (tower.activations if tower else 0)
    if batch_bytes > plan.hbm_bytes / 4:
        message += f". The batch takes {format_bytes(batch_bytes)}, so a smaller one would help"
    return DoesNotFitError(
        f"{message}. Allow row_wise, use more devices, or choose smaller tables, float16 or "
        "row-wise Adagrad.",
        overload=plan.hbm_bytes / max(1, topology.usable_bytes),
    )


def check_batch(plan: Plan) -> None:
    samples = samples_per_device(plan.batch_size, plan.topology.num_devices)
    for stack, load in loaded_stacks(plan.tables, plan.topology, samples):
        most = MAX_CALL_ROWS if stack.kind.on_sparsecore else MAX_BUFFER_ENTRIES
        sent = 0 if stack.kind.on_sparsecore else stack.peers * max(load.ids, load.distinct)
        if (needed := max(stack.cores * load.bags, load.entries, sent)) > most:
            raise DoesNotFitError(
                f"A batch of {plan.batch_size:,} brings {needed:,} bags or ids to one device for "
                f"the stack of table {stack.pieces[0].table!r}, and the limit is {most:,}. Use a "
                "smaller batch or more devices.",
                overload=needed / most,
            )


def reasons(
    assignment: Assignment, options: Options, constraints: Sequence[Constraint]
) -> Iterator[str]:
    """For each large table, what the step would take if it alone moved; for the others nothing."""
    large = set(largest_tables([own[0].table for own in options]))
    for table, choice in enumerate(assignment.choices):
        assert choice is not None
        if table not in large:
            yield ""
        elif constraints[table] == Constraint():
            yield _reason(assignment, table, choice, options[table])
        else:
            yield f"Within its constraints. {_reason(assignment, table, choice, options[table])}"


def _reason(assignment: Assignment, table: int, choice: Choice, options: Sequence[Option]) -> str:
    chosen, problem = choice.option, assignment.problem
    others = [option for option in options if option is not chosen and not option.on_host]
    if chosen.on_host and others:
        per_byte = traffic.ids(chosen.table, problem.batch_size) / chosen.table.nbytes
        return (
            "The tables do not all fit in device memory, and this one costs little to move: "
            f"{per_byte * 2**30:,.0f} ids a step for each GiB."
        )
    if not others:
        return "No other placement in device memory is possible."
    without = assignment.copy()
    without.remove(table)
    trials = [(without.with_choice(table, without.position(option)), option) for option in others]
    trial, option = min(trials, key=lambda pair: pair[0].score)
    other = f"{option.sharding} on {option.kind.engine}"
    if trial.score.excess_bytes > assignment.score.excess_bytes:
        return (
            f"No other placement fits: {other} would lack {format_bytes(trial.score.excess_bytes)}."
        )
    slower = trial.seconds / assignment.seconds - 1
    if slower < 1e-3:
        more = trial.table_bytes - assignment.table_bytes
        return f"The next best, {other}, is about as fast" + (
            f" and takes {format_bytes(more)} more on each device." if more > 0 else "."
        )
    return f"The next best, {other}, would make the step {slower:.1%} slower."
