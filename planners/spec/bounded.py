"""Reads a whole file, within a limit."""

from pathlib import Path


def read_limited(path: Path, limit: int) -> bytes:
    """It counts what it reads, since a pipe or a device tells no size and may have no end."""
    content = bytearray()
    with path.open("rb") as file:
        while block := file.read(2**20):
            content += block
            if len(content) > limit:
                raise ValueError(f"{path} is larger than {limit >> 20} MiB, the limit.")
    return bytes(content)
