"""What this machine offers the process: its memory, its folders for caches, and its TPU.

Nothing here loads torch or JAX.
"""

import contextlib
import functools
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def host_memory_bytes() -> int:
    """The machine's RAM, or less where a container or `ulimit -v` allows less."""
    limits = [psutil.virtual_memory().total, *_cgroup_limits()]
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        limits.append(max(2**20, address_space - psutil.Process().memory_info().vms))
    return min(limits)


def _cgroup_limits() -> Iterator[int]:
    """Those of the process's group and of each above it, under cgroups v2 and v1."""
    files = {"": "memory.max", "memory": "memory.limit_in_bytes"}
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controller, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents) if controller in files else ():
                with contextlib.suppress(OSError, ValueError):  # no such group here, or "max"
                    yield int((_CGROUPS / controller / folder / files[controller]).read_text())


def user_folder(variable: str, in_home: str) -> Path:
    """tpurec's folder under an XDG `variable`. It may be neither there nor writable."""
    home = os.path.expanduser("~")  # which stays "~" for a container's user without a name
    base = os.environ.get(variable) or Path("/nonexistent" if home == "~" else home, in_home)
    return Path(base, "tpurec")


def cache_folder(name: str) -> Path | None:
    """A folder for one kind of cached file, or None where nothing may be written."""
    folder = user_folder("XDG_CACHE_HOME", ".cache") / name
    if folder.is_relative_to("/nonexistent"):
        return None
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK | os.X_OK) else None


_GOOGLE = "0x1ae0"
_TPU_PCI_IDS = {"0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083"}


@functools.cache
def has_tpu() -> bool:
    """Asks the PCI bus, since starting JAX would lock the chips."""
    return any(
        (card / "vendor").read_text().strip() == _GOOGLE
        and (card / "device").read_text().strip() in _TPU_PCI_IDS
        for card in Path("/sys/bus/pci/devices").glob("*")
    )


def is_emulated() -> bool:
    """Whether TPUREC_EMULATE asks that the devices present stand in for a TPU."""
    return os.environ.get("TPUREC_EMULATE", "") not in ("", "0")


def tpu_is_available() -> bool:
    return is_emulated() or has_tpu()
