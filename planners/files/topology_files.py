"""A custom topology, described in a JSON or YAML file."""

from dataclasses import MISSING, asdict, fields
from pathlib import Path
from typing import Any

from tpurec.planners.files import documents
from tpurec.planners.spec.topologies import Topology, slice_topology


def read_topology(path: Path) -> Topology:
    """The fields are `Topology`'s. `like` names a slice that supplies those left out."""
    content = documents.read_structured(path)
    try:
        if not isinstance(content, dict):
            raise ValueError("a topology is an object with num_devices and hbm_bytes.")
        given = {documents.field_name(key): value for key, value in content.items()}
        values = asdict(slice_topology(str(given.pop("like")))) if "like" in given else {}
        values |= {"name": path.stem} | {name: _read(name, value) for name, value in given.items()}
        for field in fields(Topology):
            if field.default is MISSING and field.name not in values:
                raise ValueError(f"{field.name} is missing.")
        return Topology(**values)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read(name: str, value: Any) -> Any:
    types = {field.name: field.type for field in fields(Topology)}
    if name not in types:
        raise ValueError(f"the field {name!r} is unknown. Use like, {', '.join(types)}.")
    if types[name] is str:
        return str(value)
    if name.endswith(("_bytes", "_bandwidth")):
        return documents.as_bytes(value, name)
    if name == "flops":
        return float(documents.as_number(value, name))
    return documents.as_whole_number(value, name)
