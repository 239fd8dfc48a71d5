"""Keeps a SparseCore call, Pallas kernel or ragged exchange from training a model unchecked.

Before a stack first uses one on a TPU, its tiny case runs. The verdict is kept on the disk.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import logging
import os
import warnings
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from jax.sharding import Mesh

from tpurec import embeddings, planners
from tpurec.embeddings.diagnostics import calls
from tpurec.embeddings.diagnostics.reference import TOLERANCE, largest_error
from tpurec.embeddings.lookup.layout import TableLayout
from tpurec.embeddings.runtime import processes, targets
from tpurec.embeddings.runtime.targets import Backend
from tpurec.machine import cache_folder
from tpurec.planners.estimates import estimated_plan, make_problem
from tpurec.planners.search import fits
from tpurec.planners.sizing.stacks import Stack
from tpurec.planners.spec.plans import Plan
from tpurec.planners.spec.tables import Table

_LIBRARIES = ("jax", "jaxlib", "libtpu", "jax-tpu-embedding")
_DIFFERS = "the results differ from plain XLA's"

_log = logging.getLogger("tpurec")

_unwritten: dict[str, str] = {}
"""Verdicts by key, where the disk takes none."""


class _Check(NamedTuple):
    """A call at the sizes that decide its code. `switch` does without it."""

    name: str
    switch: str
    case: Callable[..., calls.Pairs]
    sizes: tuple[object, ...]


def checked_layout(
    plan: Plan, tables: Collection[Table], mesh: Mesh, is_automatic: bool
) -> tuple[Plan, TableLayout]:
    """The plan and its layout, with no call that fails its check. All processes call this together.

    Args:
        is_automatic: tpurec made the plan, so it may be changed, with a warning.
    """
    layout = TableLayout(plan, tables, mesh)
    is_on_tpu = targets.target_of(mesh).tpu_kind is not None and targets.is_attached(mesh)
    if not is_on_tpu or targets.forced_backend():
        return plan, layout

    verdict = functools.cache(lambda check: _verdict(check, mesh))

    def passes(check: _Check, instead: str, may_change: bool = is_automatic) -> bool:
        failure = verdict(check)
        if failure and not may_change:
            again = ", and plan again" * (check.case is calls.sparsecore_calls)
            raise NotImplementedError(f"{failure} To do without, set {check.switch}{again}.")
        if failure:
            warnings.warn(f"{failure} {instead}; {check.switch} asks for that.", stacklevel=2)
        return not failure

    refused = {
        name
        for stack in (engine.stack for engine in layout.engines if engine.stack.kind.on_sparsecore)
        if not passes(_sparsecore(stack), "Its tables move to the tensorcore engine")
        for name in stack.pieces_by_table
    }
    if refused:
        plan = _off_sparsecore(plan, (table for table in tables if table.name in refused))

    def backend_of(stack: Stack) -> Backend:
        kernels, ragged = targets.choose_backend(mesh)
        if kernels == "pallas" and stack.kind.engine != "host":
            may_change = is_automatic and targets.kernels_switch() == "auto"
            instead = "Plain XLA takes over, which may copy a narrow table to update it"
            if not all(passes(check, instead, may_change) for check in _pallas(stack)):
                kernels = "xla"
        if ragged and stack.bucketizes_ids and not stack.kind.on_sparsecore:
            may_change = is_automatic and targets.exchange_switch() == "auto"
            ragged = passes(_ragged(plan), "The padded exchange takes over", may_change)
        return Backend(kernels, ragged)

    return plan, TableLayout(plan, tables, mesh, backend_of)


def _sparsecore(stack: Stack) -> _Check:
    kind = stack.kind
    name = f"SparseCore's calls for {kind.optimizer} at width {kind.width}"
    sizes = kind.width, kind.optimizer, stack.cores
    return _Check(name, "TPUREC_SPARSECORE=0", calls.sparsecore_calls, sizes)


def _pallas(stack: Stack) -> Iterable[_Check]:
    kind = stack.kind
    for dtype in sorted({kind.dtype_of(slot) for slot in stack.slots if not kind.is_per_row(slot)}):
        name = f"the Pallas kernels for {dtype} at width {kind.width}"
        yield _Check(name, "TPUREC_KERNELS=xla", calls.pallas_kernels, (kind.width, dtype))


def _ragged(plan: Plan) -> _Check:
    name, sizes = f"the ragged exchange in {plan.exchange_dtype}", (plan.exchange_dtype,)
    return _Check(name, "TPUREC_EXCHANGE=padded", calls.ragged_exchange, sizes)


def _off_sparsecore(plan: Plan, tables: Iterable[Table]) -> Plan:
    """The shards stay, so the rest of the plan holds, that of other collections included."""
    moved = {(own.table.name, own.table.collection) for own in plan.placements_for(tables)}
    placements = [
        replace(own, engine="tensorcore", reason="SparseCore failed its check on these devices.")
        if (own.table.name, own.table.collection) in moved
        else own
        for own in plan.tables
    ]
    problem = make_problem(plan.topology, plan.batch_size, plan.exchange_dtype)
    changed = estimated_plan(placements, problem, plan.memory.reserved)
    if not fits(changed):
        raise ValueError(
            "SparseCore failed its check, and its tables do not fit the tensorcore engine as they "
            "are sharded. Set TPUREC_SPARSECORE=0, so that all are planned without it."
        )
    return changed


def _verdict(check: _Check, mesh: Mesh) -> str:
    """Why the call may not be used, or nothing. A host that lacks the verdict makes all check."""
    chips = f"{mesh.size} x {targets.target_of(mesh).tpu_kind}"
    about = {"call": check.name, "sizes": check.sizes, "devices": chips, **_software(mesh)}
    key = hashlib.sha256(json.dumps(about).encode()).hexdigest()[:24]
    folder = cache_folder("checks")
    file = folder and folder / f"{key}.json"
    known = processes.gather("check a TPU's calls", _unwritten.get(key, _read(file)))
    failure = known[0]
    if failure is None or len(set(known)) > 1:
        _log.info("Checking %s against plain XLA, once for these chips and versions.", check.name)
        failure = next(filter(None, processes.gather("report a check", _run(check, mesh))), "")
        if not failure or failure.startswith(_DIFFERS):  # an exception may be this process's own
            with contextlib.suppress(OSError):  # a half-written file reads as none
                if file:
                    file.write_text(json.dumps(about | {"failure": failure}, indent=1))
            if _read(file) is None:
                _unwritten[key] = failure
    again = f" To check again, delete {file}." if file and file.exists() else ""
    return failure and f"On {chips}, the check of {check.name} failed: {failure}.{again}"


def _run(check: _Check, mesh: Mesh) -> str:
    try:
        error = largest_error(check.case(mesh, *check.sizes))
    except ConnectionError:
        raise
    except Exception as failure:  # of any kind: JAX, Mosaic and libtpu each have their own
        return " ".join(f"{type(failure).__name__}: {failure}".split())[:400].rstrip(".")
    return "" if error <= TOLERANCE else f"{_DIFFERS} by {error:.2g}"


def _read(file: Path | None) -> str | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        if file and isinstance(failure := json.loads(file.read_bytes())["failure"], str):
            return failure
    return None


def _software(mesh: Mesh) -> dict[str, str]:
    flags = {name: os.environ.get(name, "") for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")}
    return _installed() | flags | {"runtime": targets.first_device(mesh).client.platform_version}


@functools.cache
def _installed() -> dict[str, str]:
    """tpurec goes by its source, since a clone's version number stays as the code changes."""
    folders = (Path(package.__path__[0]) for package in (embeddings, planners))
    files = [file for folder in folders for file in sorted(folder.rglob("*.py"))]
    source = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12]
    return {name: version_of(name) for name in _LIBRARIES} | {"tpurec": source}


def version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "missing"
