"""Joins the CRC-32s of a file's parts, as zlib can but Python's module cannot.

A checksum is a polynomial over GF(2), whose highest bit stands for the lowest power.
"""

_POLYNOMIAL = 0xEDB88320
_ONE_BYTE = 1 << 31 - 8
"""Multiplying by it moves a checksum past one byte."""


def join_checksums(first: int, second: int, second_size: int) -> int:
    """`zlib.crc32(a + b)`, from those of `a` and of `b`."""
    power = _ONE_BYTE
    for bit in range(second_size.bit_length()):
        first = _times(first, power) if second_size >> bit & 1 else first
        power = _times(power, power)
    return first ^ second


def _times(left: int, right: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        product ^= right * (left >> bit & 1)
        right = right >> 1 ^ _POLYNOMIAL * (right & 1)
    return product
