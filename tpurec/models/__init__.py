"""Models that TorchRec lacks, in plain PyTorch around its tables or ours."""

from tpurec.models.mmoe import MMoE
from tpurec.models.sequential import HSTU, SASRec, SequentialModel

__all__ = ["HSTU", "MMoE", "SASRec", "SequentialModel"]
