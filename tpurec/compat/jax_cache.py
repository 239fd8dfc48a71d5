"""The format of JAX's persistent cache."""

from pathlib import Path


def read_entry(entry: Path) -> bytes:
    """A compiled program. If it is damaged, the error is zlib's or zstandard's."""
    from jax._src.compilation_cache import decompress_executable

    return decompress_executable(entry.read_bytes())
