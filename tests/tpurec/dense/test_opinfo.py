"""Every Core ATen operator on a few of its samples. tests/support/opinfo.py runs all of them."""

import re

import opinfo
import pytest

from tpurec.dense.capture import decompositions
from tpurec.dense.lowerings import LOWERINGS

OPERATORS = opinfo.core_operators()
NOT_PASSING = {
    "native_dropout": "no sample",
    "native_layer_norm_backward": "gradient differs",
    "rand": "no sample",
    "randperm": "no sample",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(OPERATORS.keys() - NOT_PASSING.keys()))
def test_values_and_gradients_on_torchs_samples(name, quick_xla):
    assert opinfo.check(OPERATORS[name], at_most=3) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", NOT_PASSING)
def test_the_known_failures_still_fail(name, quick_xla):
    with pytest.raises(AssertionError, match=NOT_PASSING[name]):
        opinfo.check(OPERATORS[name])


def test_every_core_operator_has_a_way_to_xla():
    known = LOWERINGS.keys() | decompositions().keys()
    for op in OPERATORS.values():
        assert op in known or op._can_decompose() or op._schema.is_mutable, op


def test_the_page_agrees_with_these_tests():
    coverage = opinfo.PAGE.read_text().partition(opinfo.HEADING)[2]
    assert re.findall(r"`(\w+)`", coverage) == list(NOT_PASSING)
    assert f"{len(OPERATORS) - len(NOT_PASSING)} of {len(OPERATORS)} " in coverage
