"""`tpurec plan` and `tpurec size`, and how their arguments become tables and a topology."""

import contextlib
import enum
import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tpurec.cli.flags import MAX_COUNT, Header, Json, Separator, on_all_hosts, show
from tpurec.embeddings.runtime import processes
from tpurec.files import drafting_file
from tpurec.planners.files.dialects import NO_HINTS, Hints
from tpurec.planners.files.documents import as_bytes, is_parquet, is_structured
from tpurec.planners.files.page import render_page
from tpurec.planners.files.table_lists import TableList, read_table_list
from tpurec.planners.files.topology_files import read_topology
from tpurec.planners.search import search
from tpurec.planners.search.slices import Offer, offers
from tpurec.planners.spec.plans import Plan
from tpurec.planners.spec.report import format_bytes, format_columns, format_ms
from tpurec.planners.spec.tables import OPTIMIZER_STATE
from tpurec.planners.spec.topologies import GENERATIONS, Topology, parse_slice, slice_topology

OptimizerName = enum.StrEnum("OptimizerName", list(OPTIMIZER_STATE))  # type: ignore[misc]

_FUNCTION = re.compile(r"(.+\.py|[\w.]+):(\w+)")


class ExchangeDtype(enum.StrEnum):
    """The type in which rows travel between devices."""

    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"


Tables = Annotated[
    str,
    Argument(
        help="A table list (JSON, YAML or CSV), or file.py:function returning a model, or "
        "(model, example_batch)."
    ),
]
BatchSize = Annotated[
    int | None,
    Option(
        min=1,
        max=MAX_COUNT,
        help="Samples a step, over all devices. Default: the example's, or 512.",
    ),
]
Optimizer = Annotated[
    OptimizerName | None,
    Option(case_sensitive=False, metavar="NAME", help=f"One of {', '.join(OPTIMIZER_STATE)}."),
]
DenseOptimizer = Annotated[
    OptimizerName | None,
    Option(
        case_sensitive=False, metavar="NAME", help="The tower's, if it is counted. Default: adam."
    ),
]
Sample = Annotated[
    Path | None, Option(metavar="FILE", help="Measure pooling factors and skew on this data.")
]
Reserve = Annotated[
    str | None,
    Option(metavar="SIZE", help="Memory to leave beyond what is counted, such as 2GiB."),
]


def plan(
    tables: Tables,
    topology: Annotated[
        str | None,
        Option(
            help="A slice such as v5p-32, or a JSON or YAML file. Default: the devices present."
        ),
    ] = None,
    batch_size: BatchSize = None,
    optimizer: Optimizer = None,
    sample: Sample = None,
    reserve: Reserve = None,
    exchange_dtype: Annotated[
        ExchangeDtype, Option(case_sensitive=False, help="Of rows sent by the main cores.")
    ] = ExchangeDtype.FLOAT32,
    verify: Annotated[
        bool, Option("--verify", help="Compile the plan, and report the compiler's memory.")
    ] = False,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="PLAN.json", help="Save the plan.")
    ] = None,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Write a page about the plan.")
    ] = None,
    as_json: Json = False,
    stablehlo: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write the lookups and updates, lowered. Needs no libtpu."),
    ] = None,
    dense_optimizer: DenseOptimizer = None,
    separator: Separator = None,
    header: Header = None,
) -> None:
    """Decide where each table goes, and whether they fit."""
    _check_outputs([output, html, stablehlo], [Path(tables), sample, Path(topology or ".")])
    if topology is not None:
        _stay_off_tpus()
    with on_all_hosts() if topology is None else contextlib.nullcontext():
        target = _load_topology(topology)
    if topology is not None and (verify or stablehlo):
        _check_is_slice(target.name, "--verify compiles" if verify else "--stablehlo lowers")
    hints = Hints.from_flags(separator, header)
    listed = _load_tables(
        tables, optimizer, sample, reserve, dense_optimizer, target, batch_size, hints
    )
    result = search(
        listed.tables,
        target,
        listed.constraints,
        batch_size or listed.batch_size,
        listed.reserved_bytes,
        exchange_dtype.value,
        listed.tower,
    )
    if verify:
        from tpurec.embeddings.diagnostics import verification
        from tpurec.embeddings.runtime.mesh import devices_present

        result = verification.verify(result, devices_present() if topology is None else None)
    program = stablehlo and _lowered(result, on_devices_present=topology is None)
    if processes.rank():
        return
    if stablehlo and program:
        with _drafting(stablehlo) as draft:
            draft.write_text(program, encoding="utf-8")
    if output:
        with _drafting(output) as draft:
            result.save(draft)
    if html:
        with _drafting(html) as draft:
            draft.write_text(render_page(result), encoding="utf-8")
    show(json.dumps(result.to_dict()) if as_json else str(result))


def _stay_off_tpus() -> None:
    """No device is needed, and libtpu would ask a metadata server."""
    os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")


def _drafting(path: Path) -> contextlib.AbstractContextManager[Path]:
    """A link, a pipe or a device such as /dev/stdout is written through, and not replaced."""
    is_special = path.is_symlink() or (path.exists() and not path.is_file())
    return contextlib.nullcontext(path) if is_special else drafting_file(path)


def _check_outputs(outputs: list[Path | None], inputs: list[Path | None]) -> None:
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"Cannot write {path}. Name a file in a folder that exists.")
        if path.resolve() in taken:
            raise ValueError(f"Writing {path} would overwrite another file of this command.")
        taken.add(path.resolve())


def _lowered(result: Plan, on_devices_present: bool) -> str:
    from tpurec.embeddings.diagnostics.verification import lower_tables
    from tpurec.embeddings.runtime.mesh import devices_present
    from tpurec.embeddings.runtime.offline import describe_tpu

    if on_devices_present:
        if (platform := devices_present()[0].platform) != "tpu":
            show(f"Lowering for the {platform} devices present. For a TPU, give --topology.", True)
        return lower_tables(result, devices_present()).as_text()
    return lower_tables(result, describe_tpu(result.topology.name, lower_only=True)).as_text()


def _check_is_slice(name: str, need: str) -> None:
    try:
        parse_slice(name)
    except ValueError:
        raise ValueError(
            f"{need} for a TPU slice, and {name!r} names none. Give the description the name of "
            "the slice that it describes, such as v5p-32."
        ) from None


def size(
    tables: Tables,
    batch_size: BatchSize = None,
    optimizer: Optimizer = None,
    sample: Sample = None,
    reserve: Reserve = None,
    as_json: Json = False,
    dense_optimizer: DenseOptimizer = None,
    separator: Separator = None,
    header: Header = None,
) -> None:
    """Find the smallest slice of each TPU generation that holds the tables, and the cheapest."""
    _stay_off_tpus()
    hints = Hints.from_flags(separator, header)
    listed = _load_tables(
        tables, optimizer, sample, reserve, dense_optimizer, None, batch_size, hints
    )
    arguments = listed.constraints, batch_size or listed.batch_size, listed.reserved_bytes
    found = {
        name: offers(chip, listed.tables, *arguments, listed.tower)
        for name, chip in GENERATIONS.items()
    }
    every = [offer for own in found.values() for offer in own]
    if not every:
        total = format_bytes(sum(table.nbytes for table in listed.tables))
        raise ValueError(
            f"No slice holds these tables ({total}){' and their tower' if listed.tower else ''} in "
            "HBM at this batch size and within their constraints. `tpurec plan` says what stands "
            "in the way, and can use host memory."
        )
    if missing := [name for name, own in found.items() if not own]:
        typer.echo(f"No slice of {', '.join(missing)} holds the tables.", err=True)
    uneven = (own.plan for own in every if own.plan.batch_size % own.plan.topology.num_devices)
    if listed.tower and (names := [plan.topology.name for plan in uneven]):
        typer.echo(
            f"The devices of {', '.join(names)} cannot share this batch evenly, so the tower may "
            "take far more than is counted. Make the batch a multiple of their number.",
            err=True,
        )
    cheapest = min(every, key=lambda offer: offer.dollars_per_billion_samples)
    if as_json:
        entries = [[_entry(offer, offer is cheapest) for offer in own] for own in found.values()]
        slices = {
            "slices": [own[0] for own in entries if own],
            "larger_slices": [entry for own in entries for entry in own[1:]],
        }
        typer.echo(json.dumps(slices | {"cheapest": cheapest.plan.topology.name}))
        return
    titles = ("slice", "devices", "memory of each", "ms a step", "bound by", "samples a second")
    rows = [(*_cells(offer), "cheapest" * (offer is cheapest)) for offer in every]
    typer.echo(format_columns([(*titles, "$ an hour", "$ a billion samples", ""), *rows]))
    counted = "" if listed.tower else ", and leave out the tower; an example batch would add it"
    typer.echo(
        f"Times are estimates for a batch of {cheapest.plan.batch_size:,}{counted}.\n"
        "Prices are US on-demand list prices of October 2026."
    )


def _entry(offer: Offer, is_cheapest: bool) -> dict[str, object]:
    best, step = offer.plan, offer.step
    return {
        "topology": best.topology.name,
        "step_ms": best.step_ms,
        "dollars_per_hour": offer.dollars_per_hour,
        "num_devices": best.topology.num_devices,
        "hbm_bytes": best.hbm_bytes,
        "host_ms": step.host_ms,
        "whole_step_ms": step.whole_step_ms,
        "bound_by": step.bound_by,
        "samples_per_second": step.samples_per_second,
        "dollars_per_billion_samples": offer.dollars_per_billion_samples,
        "cheapest": is_cheapest,
    } | ({"tower_ms": step.tower.ms} if step.tower else {})


def _cells(offer: Offer) -> tuple[str, ...]:
    slice_, step = offer.plan.topology, offer.step
    return (
        slice_.name,
        str(slice_.num_devices),
        f"{format_bytes(offer.plan.hbm_bytes)} of {format_bytes(slice_.hbm_bytes)}",
        format_ms(step.whole_step_ms),
        step.bound_by,
        f"{step.samples_per_second:,.0f}",
        f"{offer.dollars_per_hour:,.2f}",
        f"{offer.dollars_per_billion_samples:,.2f}",
    )


def _load_tables(
    source: str,
    optimizer: OptimizerName | None,
    sample: Path | None,
    reserve: str | None,
    dense_optimizer: OptimizerName | None,
    topology: Topology | None,
    batch_size: int | None,
    hints: Hints,
) -> TableList:
    """`hints` are for the sample if it is text, and else for the table list."""
    function = None if Path(source).exists() else _FUNCTION.fullmatch(source)
    has_text_sample = sample is not None and not is_parquet(sample)
    if hints != NO_HINTS and not has_text_sample and (function or is_structured(Path(source))):
        raise ValueError(
            "--separator, --header and --no-header are for a sample or a table list in delimited "
            "text, and there is none. Leave them out."
        )
    if function:
        from tpurec.cli.functions import list_function

        name = dense_optimizer.value if dense_optimizer else None
        listed = list_function(function[1], function[2], topology, name, batch_size)
    else:
        listed = read_table_list(Path(source), NO_HINTS if has_text_sample else hints)
    if dense_optimizer and not listed.tower:
        raise ValueError(
            "--dense-optimizer is for a tower that is counted. Give a file.py:function that "
            "returns (model, example_batch), or leave the flag out."
        )
    if optimizer is not None:
        listed = listed.with_optimizer(optimizer.value)
    if reserve is not None:
        listed = replace(listed, reserved_bytes=as_bytes(reserve, "--reserve"))
    if sample is not None:
        from tpurec.training.inputs.samples import measure_tables

        listed, note = measure_tables(listed, sample, hints)
        show(note, err=True)
    return listed


def _load_topology(name: str | None) -> Topology:
    if name is None:
        from tpurec.embeddings.runtime.mesh import make_mesh, topology_of

        return topology_of(make_mesh())
    return read_topology(Path(name)) if is_structured(Path(name)) else slice_topology(name)
