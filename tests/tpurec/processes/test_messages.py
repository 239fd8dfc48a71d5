"""What hosts send each other arrives with its types, and can make its reader run nothing."""

import collections
import enum
import json
import os
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from twins import dlrm, dlrm_batch

import tpurec
from tpurec.cluster.tensors import register_tensors
from tpurec.embeddings.runtime.messages import decode, encode
from tpurec.step.arguments import flatten, named, resolved

Pair = collections.namedtuple("Pair", "left right")


class Mode(enum.Enum):
    FAST = "fast"


def sent(value):
    register_tensors()
    return decode(encode(value))


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**70, -0.0, float("inf"), float("nan"), "é\ud800", b"\0\xff", b""],
        {("a", 1): [(), []], 2: {"array": ["array", "int8", 1]}, None: range(3, 9, 2)},
        [np.float32(0.1), np.int64(-3), np.bool_(True), torch.bfloat16],
    ],
)
def test_plain_values_keep_their_types(value):
    assert repr(sent(value)) == repr(value)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(12, dtype=np.uint64).reshape(3, 4).T,
        np.zeros((0, 3), np.float16),
        np.array(2.5),
        np.array([1.5, -2], jnp.bfloat16),
        np.array(["é", "long"]),
        np.arange(3, dtype=">i4"),
    ],
    ids=lambda array: str(array.dtype),
)
def test_arrays_keep_their_values_and_can_be_written(array):
    _, received = sent((np.ones(1, np.int8), array))
    assert (received.shape, received.tolist()) == (array.shape, array.tolist())
    assert received.dtype.name == array.dtype.name and received.flags.writeable


def test_tensors_keep_their_dtypes_and_layouts():
    matrix = torch.randn(3, 4).relu()
    tensors = [matrix.T.bfloat16(), matrix[:, 1], matrix[:0], matrix > 0, torch.tensor(3)]
    tensors += [torch.nn.Parameter(matrix), matrix.to_sparse(), matrix.to_sparse_csr()]
    torch.testing.assert_close(sent(tensors), tensors, rtol=0, atol=0)


def test_a_plan_arrives_equal():
    plan = tpurec.plan(dlrm(rows=(11, 4_000_000, 23)), "v5p-8")
    assert sent(plan) == plan


def test_a_batch_s_structure_reaches_a_process_that_has_none():
    batch = (dlrm_batch(), {"a": Pair(None, 1.5)}, torch.float16, torch.device("cpu"), Mode.FAST)
    structure = flatten(batch, [])
    assert resolved(sent(named(structure))) == structure


@pytest.mark.parametrize("name", [("os", "system"), ("subprocess", "Popen"), ("this", "s")])
def test_a_structure_names_no_other_class(name):
    with pytest.raises(TypeError, match="cannot find the class"):
        resolved({"class": name})


def framed(tree):
    text = json.dumps(tree).encode()
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    "message",
    [
        b"",
        pickle.dumps(os.getpid),
        framed(["os.getpid"]),
        framed(["torch.dtype", "load"]),
        framed(["array", "object", 1]) + bytes(8),
        framed(["array", "int64", 2**40]),
        encode(np.arange(3))[:-1],
    ],
    ids=range(7),
)
def test_other_bytes_are_refused(message):
    register_tensors()
    with pytest.raises(RuntimeError, match="cannot read"):
        decode(message)


@pytest.mark.parametrize("value", [os.getpid, {1}, np.array([None])], ids=type)
def test_other_values_are_not_sent(value):
    with pytest.raises(TypeError, match="cannot be sent"):
        encode(value)
