"""Decides where each table lives, and how large every array is.

Tables, a topology and constraints come in, and a `Plan` goes out. It is plain Python and NumPy.
Each folder imports only those before it: `spec`, `sizing`, `estimates`, `search`, `files`.
"""

import sys

from tpurec.planners.spec import placements, plans, tables, topologies

# The pickles of release 0.1 name their classes by these paths.
_MOVED = {"memory": plans} | {
    module.__name__.rpartition(".")[2]: module for module in (placements, plans, tables, topologies)
}
sys.modules.update({f"{__name__}.{name}": module for name, module in _MOVED.items()})
