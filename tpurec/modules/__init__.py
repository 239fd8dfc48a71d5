"""Collections that look like TorchRec's."""

from tpurec.modules import collisions  # noqa: F401  # watches for TorchRec's wrappers around ours
