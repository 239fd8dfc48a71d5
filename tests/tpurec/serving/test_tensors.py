"""The quick reading of raw BYTES, against the plain one."""

import struct
from unittest import mock

from hypothesis import example, given, settings
from hypothesis import strategies as st

from tpurec.serving import tensors
from tpurec.serving.requests import BadRequest, Extent

TEXTS = st.lists(
    st.text("aé\0\1", max_size=5) | st.sampled_from(["b" * 255, "c" * 256]), min_size=1
)


def serialized(texts):
    return b"".join(struct.pack("<I", len(text.encode())) + text.encode() for text in texts)


def read(size, raw, many):
    with mock.patch.object(tensors, "_MANY", many):
        try:
            return tensors.from_raw("x", "BYTES", [size], Extent(size), raw)
        except BadRequest:
            return None


def test_short_texts_need_no_loop():
    texts = ["", "", "é", "a" * 255, "", "b", ""]
    assert tensors._short_texts(len(texts), serialized(texts)) == texts


@settings(max_examples=300, deadline=None, database=None)
@given(TEXTS, st.integers(0, 40), st.sampled_from([0, 1, 2, 255]))
@example(["\0\0\0\0"], 0, 0)
def test_both_read_the_same_even_from_damaged_bytes(texts, place, byte):
    raw = bytearray(serialized(texts))
    assert read(len(texts), bytes(raw), 1) == texts
    raw[place % len(raw)] = byte
    assert read(len(texts), bytes(raw), 1) == read(len(texts), bytes(raw), 10**9)
