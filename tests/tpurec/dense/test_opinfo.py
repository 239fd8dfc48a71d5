"""A seeded share of the sweep in tests/support/opinfo.py, and the page that it writes."""

import random
import re

import opinfo
import pytest

from tpurec.dense.capture import decompositions
from tpurec.dense.lowerings import LOWERINGS

OPERATORS = opinfo.core_operators()
COVERAGE = opinfo.PAGE.read_text().partition(opinfo.HEADING)[2]
PASSING = [name for name in OPERATORS if f"`{name}`" not in COVERAGE]


@pytest.mark.parametrize("name", sorted(random.Random(0).sample(PASSING, 16)))
def test_values_and_gradients_on_torchs_samples(name):
    assert opinfo.check(OPERATORS[name], at_most=5) > 0


def test_every_core_operator_has_a_way_to_xla():
    known = LOWERINGS.keys() | decompositions().keys()
    for op in OPERATORS.values():
        assert op in known or op._can_decompose() or op._schema.is_mutable, op


def test_the_page_counts_this_torchs_operators():
    passing, total = map(int, re.search(r"(\d+) of (\d+)", COVERAGE).groups())
    assert (passing, total) == (len(PASSING), len(OPERATORS))
    assert passing >= 0.9 * total
