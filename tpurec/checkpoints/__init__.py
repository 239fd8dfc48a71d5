"""Saves and loads a model with its optimizers, under any plan and on any number of devices.

A model and its optimizers come in, and a folder with a manifest and chunked arrays goes out.
Loading goes the other way, and also takes the files of torch and TorchRec. Both ways pass through
`contents.Contents`. Start at `saving.save` and `loading.load`.
"""

from tpurec.checkpoints.contents import DamagedCheckpoint
from tpurec.checkpoints.loading import load, read_extra
from tpurec.checkpoints.saving import PendingSave, save

__all__ = ["DamagedCheckpoint", "PendingSave", "load", "read_extra", "save"]
