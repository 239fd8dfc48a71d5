"""Saves and loads a model with its optimizers, under any plan and on any number of devices."""

from tpurec.checkpoints.contents import DamagedCheckpoint
from tpurec.checkpoints.loading import load, read_extra
from tpurec.checkpoints.saving import save
from tpurec.checkpoints.writing import PendingSave

__all__ = ["DamagedCheckpoint", "PendingSave", "load", "read_extra", "save"]
