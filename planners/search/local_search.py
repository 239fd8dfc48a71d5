"""Builds assignments greedily, and improves the best by taking parts out and putting them back."""

import random
from collections.abc import Callable, Iterator, Sequence

from tpurec.planners.estimates import Problem
from tpurec.planners.search.assignment import Assignment, Room, Score
from tpurec.planners.search.bounds import heaviest_shard
from tpurec.planners.search.options import Option, Options

_MOST_TRIALS = 3000
"""Options tried in all. A count rather than a time, so that the plan is the same everywhere."""

_FEW_TABLES = 16
_CLOSE_ENOUGH = 1.01


def starting_points(options: Options, problem: Problem, room: Room) -> Iterator[Assignment]:
    """The usual rules of thumb, so that no plan is worse than they are, and a few of our own."""

    def only(allows: Callable[[Option], bool]) -> list[Option]:
        """Each table's fastest option among those allowed, or among all. The host comes last."""
        return [
            min(own, key=lambda o: (o.on_host, not allows(o), o.mean_seconds)) for own in options
        ]

    devices = problem.topology.num_devices
    fastest = only(lambda option: True)
    share = sum(option.mean_seconds for option in fastest) / 4
    fair_bytes = sum(option.mean_bytes for option in fastest) / 4
    heaviest = heaviest_shard(options, devices)[1] if options else 0
    rules: list[Callable[[Option], bool]] = [
        lambda o: o.sharding == "row_wise",
        lambda o: o.sharding == "row_wise" and not o.kind.on_sparsecore,
        lambda o: o.sharding == "table_wise",
        lambda o: o.owners == devices,
        lambda o: o.owners == devices or o.owner_seconds <= share,
        lambda o: o.owners == devices or o.owner_seconds <= heaviest,
        lambda o: o.owners == devices or (o.owner_seconds <= share and o.shard_bytes <= fair_bytes),
    ]
    tried = []
    for chosen in [*map(only, rules), fastest]:
        if chosen not in tried:
            tried.append(chosen)
            for by_memory in (False, True)[: 1 + any(o.owners < devices for o in chosen)]:
                yield _place_all(options, chosen, problem, room, by_memory)


def spilled(options: Options, problem: Problem, room: Room) -> Assignment:
    """Everything spread evenly, with the coldest tables on the host until the rest fits."""
    chosen = [min(own, key=_even_first) for own in options]
    on_host = [min(own, key=lambda o: (not o.on_host, *_even_first(o))) for own in options]
    movable = [n for n, option in enumerate(chosen) if on_host[n].on_host and not option.on_host]
    excess = sum(option.mean_bytes for option in chosen if not option.on_host) - room.device
    host_room = room.host - sum(option.mean_bytes for option in chosen if option.on_host)
    for n in sorted(movable, key=lambda n: heat(chosen[n], on_host[n])):
        if excess > 0 and on_host[n].mean_bytes <= host_room:
            excess, host_room = excess - chosen[n].mean_bytes, host_room - on_host[n].mean_bytes
            chosen[n] = on_host[n]
    return _place_all(options, chosen, problem, room, by_memory=True)


def _even_first(option: Option) -> tuple[bool, bool, int, float]:
    return option.on_host, option.kind.replicated, -option.owners, option.mean_seconds


def heat(in_hbm: Option, on_host: Option) -> float:
    """The time that each byte costs when it moves to the host."""
    return (on_host.mean_seconds - in_hbm.mean_seconds) / in_hbm.mean_bytes


def _place_all(
    options: Options, chosen: Sequence[Option], problem: Problem, room: Room, by_memory: bool
) -> Assignment:
    assignment = Assignment(options, problem, room)

    def size(table: int) -> float:
        return chosen[table].shard_bytes if by_memory else chosen[table].owner_seconds

    for table in sorted(range(len(chosen)), key=size, reverse=True):
        assignment.add(table, assignment.position(chosen[table], by_memory))
    return assignment


def improve(start: Assignment, options: Options, lower_bound: float) -> Assignment:
    generator, best, best_score = random.Random(0), start, start.score
    current, current_score = best, best_score
    trials = min(_MOST_TRIALS, 4 * sum(map(len, options)) ** 2)
    if len(options) > _FEW_TABLES:  # many tables even out, so the start is nearly the best
        trials //= 4
    while trials > 0 and (
        best_score.excess_bytes or best_score.seconds > _CLOSE_ENOUGH * lower_bound
    ):
        candidate, tables = current.copy(), _pick(current, generator)
        for table in tables:
            candidate.remove(table)
        if generator.random() < 0.7:
            tables.sort(key=lambda table: -options[table][0].mean_seconds)
        # A greedy step cannot see that a new stack pays once several tables share it.
        pushed = generator.choice(options[tables[0]]) if generator.random() < 0.5 else None
        pushes = generator.choice([1, len(tables)])
        for count, table in enumerate(tables):
            like = [o for o in options[table] if count < pushes and pushed and _alike(o, pushed)]
            candidate = _with_best(candidate, table, like or options[table])
            trials -= len(like or options[table])
        score = candidate.score
        if score < best_score:
            best, best_score = candidate, score
        # Slightly worse steps are taken too, as the way out of a local optimum.
        if score <= current_score or score <= best_score._replace(
            seconds=1.03 * best_score.seconds
        ):
            current, current_score = candidate, score
    return best


def _alike(one: Option, other: Option) -> bool:
    same_cut = (one.sharding, one.shards) == (other.sharding, other.shards)
    return same_cut and one.kind.engine == other.kind.engine


def _pick(assignment: Assignment, generator: random.Random) -> list[int]:
    """A few tables at random, or those of one stack."""
    choices = assignment.choices
    tables = generator.sample(range(len(choices)), min(len(choices), generator.randint(1, 4)))
    if generator.random() < 0.3:
        kinds = [choice and choice.option.kind for choice in choices]
        stacked = [n for n, kind in enumerate(kinds) if kind == kinds[tables[0]] and n != tables[0]]
        return [tables[0], *generator.sample(stacked, min(len(stacked), 40))]
    return tables


def _with_best(assignment: Assignment, table: int, options: Sequence[Option]) -> Assignment:
    scored: list[tuple[Score, int, Assignment]] = []
    for option in options:
        for by_memory in (False, True):
            trial = assignment.with_choice(table, assignment.position(option, by_memory))
            scored.append((trial.score, len(scored), trial))
            if not scored[-1][0].excess_bytes or option.owners == len(trial.owner_seconds):
                break
    return min(scored)[2]


def bring_back(assignment: Assignment, options: Options) -> Assignment:
    """Return to device memory whatever fits there, the smallest first, even if it is no faster."""
    spilt = [n for n, own in enumerate(assignment.choices) if own and own.option.on_host]
    for table in sorted(spilt, key=lambda n: options[n][0].table.nbytes):
        if in_hbm := [option for option in options[table] if not option.on_host]:
            without = assignment.copy()
            without.remove(table)
            trial = _with_best(without, table, in_hbm)
            if trial.score.excess_bytes <= assignment.score.excess_bytes:
                assignment = trial
    return assignment
