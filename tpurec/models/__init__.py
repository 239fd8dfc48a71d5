"""Models that TorchRec lacks, in plain PyTorch around its collections or ours."""

from tpurec.models.mmoe import MMoE

__all__ = ["MMoE"]
