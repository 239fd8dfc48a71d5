"""`tpurec plan` and `tpurec size`, and how their arguments become tables and a topology."""

import contextlib
import enum
import importlib
import json
import os
import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tpurec.cli.flags import Json, on_all_hosts, show
from tpurec.embeddings.runtime import processes
from tpurec.files import drafting_file
from tpurec.planners.files.documents import as_bytes, is_structured
from tpurec.planners.files.page import render_page
from tpurec.planners.files.table_lists import TableList, read_table_list
from tpurec.planners.files.topology_files import read_topology
from tpurec.planners.search import search
from tpurec.planners.search.slices import smallest_slice
from tpurec.planners.spec.plans import DEFAULT_BATCH_SIZE, Plan
from tpurec.planners.spec.report import format_bytes, format_columns
from tpurec.planners.spec.tables import OPTIMIZER_STATE
from tpurec.planners.spec.topologies import GENERATIONS, Topology, parse_slice, slice_topology

OptimizerName = enum.StrEnum("OptimizerName", list(OPTIMIZER_STATE))  # type: ignore[misc]

_FUNCTION = re.compile(r"(.+\.py|[\w.]+):(\w+)")


class ExchangeDtype(enum.StrEnum):
    """The type in which rows travel between devices."""

    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"


Tables = Annotated[
    str, Argument(help="A table list (JSON, YAML or CSV), or module:function returning a model.")
]
BatchSize = Annotated[int, Option(min=1, max=2**31, help="Samples a step, over all devices.")]
Optimizer = Annotated[
    OptimizerName | None,
    Option(case_sensitive=False, metavar="NAME", help=f"One of {', '.join(OPTIMIZER_STATE)}."),
]
Sample = Annotated[
    Path | None, Option(metavar="FILE", help="Measure pooling factors and skew on this data.")
]
Reserve = Annotated[
    str | None, Option(metavar="SIZE", help="Memory to leave for the dense tower, such as 2GiB.")
]


def plan(
    tables: Tables,
    topology: Annotated[
        str | None,
        Option(
            help="A slice such as v5p-32, or a JSON or YAML file. Default: the devices present."
        ),
    ] = None,
    batch_size: BatchSize = DEFAULT_BATCH_SIZE,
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
) -> None:
    """Decide where each table goes, and whether they fit."""
    _check_outputs([output, html, stablehlo], [Path(tables), sample, Path(topology or ".")])
    if topology is not None:  # no device is needed, and libtpu would ask a metadata server
        os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
    with on_all_hosts() if topology is None else contextlib.nullcontext():
        target = _load_topology(topology)
    if topology is not None and (verify or stablehlo):
        _check_is_slice(target.name, "--verify compiles" if verify else "--stablehlo lowers")
    listed = _load_tables(tables, optimizer and optimizer.value, sample, reserve)
    result = search(
        listed.tables,
        target,
        listed.constraints,
        batch_size,
        listed.reserved_bytes,
        exchange_dtype.value,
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
    typer.echo(json.dumps(result.to_dict()) if as_json else str(result))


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
    batch_size: BatchSize = DEFAULT_BATCH_SIZE,
    optimizer: Optimizer = None,
    sample: Sample = None,
    reserve: Reserve = None,
    as_json: Json = False,
) -> None:
    """Find the smallest slice of each TPU generation that holds the tables in HBM."""
    listed = _load_tables(tables, optimizer and optimizer.value, sample, reserve)
    arguments = listed.tables, listed.constraints, batch_size, listed.reserved_bytes
    found = {name: smallest_slice(chip, *arguments) for name, chip in GENERATIONS.items()}
    offers = [offer for offer in found.values() if offer]
    if not offers:
        total = format_bytes(sum(table.nbytes for table in listed.tables))
        raise ValueError(
            f"No slice holds these tables ({total}) in HBM at this batch size and within their "
            "constraints. `tpurec plan` says what stands in the way, and can use host memory."
        )
    if missing := [name for name, offer in found.items() if not offer]:
        typer.echo(f"No slice of {', '.join(missing)} holds the tables.", err=True)
    if as_json:
        slices = [
            {"topology": best.topology.name, "step_ms": best.step_ms, "dollars_per_hour": dollars}
            | {"num_devices": best.topology.num_devices, "hbm_bytes": best.hbm_bytes}
            for best, dollars in offers
        ]
        typer.echo(json.dumps({"slices": slices}))
        return
    rows = [("slice", "devices", "memory of each", "estimated ms a step", "$ an hour")]
    for best, dollars in offers:
        slice_, used = best.topology, format_bytes(best.hbm_bytes)
        memory = f"{used} of {format_bytes(slice_.hbm_bytes)}"
        rows.append(
            (slice_.name, str(slice_.num_devices), memory, f"{best.step_ms:.3g}", f"{dollars:,.2f}")
        )
    typer.echo(format_columns(rows))
    typer.echo(
        "Times are for the tables alone. Prices are US on-demand list prices of October 2026."
    )


def _load_tables(
    source: str, optimizer: str | None, sample: Path | None, reserve: str | None
) -> TableList:
    function = None if Path(source).exists() else _FUNCTION.fullmatch(source)
    listed = _from_function(*function.groups()) if function else read_table_list(Path(source))
    if optimizer is not None:
        listed = listed.with_optimizer(optimizer)
    if reserve is not None:
        listed = replace(listed, reserved_bytes=as_bytes(reserve, "--reserve"))
    if sample is not None:
        from tpurec.training.inputs.samples import measure_tables

        listed, note = measure_tables(listed, sample)
        print(note, file=sys.stderr)
    return listed


def _load_topology(name: str | None) -> Topology:
    if name is None:
        from tpurec.embeddings.runtime.mesh import make_mesh, topology_of

        return topology_of(make_mesh())
    return read_topology(Path(name)) if is_structured(Path(name)) else slice_topology(name)


def _from_function(module: str, name: str) -> TableList:
    """The function runs on the meta device, so that its tables take no memory."""
    import torch

    from tpurec.modules.sharding.planning import list_tables

    sys.path.insert(0, str(Path(module).parent if module.endswith(".py") else Path.cwd()))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            is_file = module.endswith(".py")
            names = runpy.run_path(module) if is_file else vars(importlib.import_module(module))
            if name not in names:
                raise AttributeError(f"{module} has no function {name!r}")
            with torch.device("meta"):
                listed = list_tables(names[name]())
    except Exception as error:
        raise ValueError(
            f"{module}:{name} gave no model: {type(error).__name__}: {error}. It must take no "
            "arguments, and return a module or a list of TorchRec's configs."
        ) from None
    if not listed.tables:
        raise ValueError(f"What {module}:{name} returns has no tables.")
    return listed
