"""Whether this host has a TPU, found without JAX or torch."""

import functools
from pathlib import Path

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
