"""A row's initial values depend on its whole id, which may need more than 32 bits."""

import numpy as np
import pytest
from jax.extend.random import threefry_2x32

from tpurec.embeddings.engines import row_access
from tpurec.embeddings.fills import Fill
from tpurec.embeddings.runtime.mesh import devices_present, make_mesh
from tpurec.embeddings.storage import Storage
from tpurec.planners.sizing.stacks import Piece, Stack, StackKind

ROWS, WIDTH, SEED = 4, 3, 7


def filled(owners, skipped):
    """Some rows of the first of `owners` devices, as if `skipped` rows lay before its array."""

    class Window(Stack):
        def owners(self, piece):
            return owners

    kind = StackKind("", "tensorcore", WIDTH, "float32", "sgd", False, False)
    stack = Window(kind, 1, ROWS, (Piece("t", range(WIDTH), range(1), ROWS, (-skipped,)),))
    storage = Storage(make_mesh(devices_present()[:1]), ROWS, (WIDTH,), "float32")
    fills = {"t": Fill(scale=1, seed=SEED)}
    return np.asarray(row_access.fill(stack, storage, row_access.allocate(storage), fills))


def test_rows_that_are_2_to_the_32_apart_differ():
    assert (filled(1024, 0) != filled(1024, 2**22)).all()


@pytest.mark.parametrize(
    ("owners", "skipped"),
    [(1, 0), (3, 2**29), (2, 2**30 - 2), (3, 2**32 // 3 - 1), (6144, 10**9), (2**15, 2**31 - 9)],
)
def test_a_row_is_drawn_from_its_id_alone(owners, skipped):
    """Below 2^32 the key is (seed, 0), as it was in release 0.1."""
    for row, values in enumerate(filled(owners, skipped)):
        high, low = divmod((skipped + row) * owners, 2**32)
        for column, value in enumerate(values):
            bits = int(threefry_2x32(np.uint32([SEED, high]), np.uint32([low, column]))[0])
            assert value == ((bits >> 9) + 0.5) * 2.0**-23
