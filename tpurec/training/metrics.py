"""How good the predicted click probabilities are."""

import math

import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torchmetrics.functional.classification import binary_auroc


def score(logits: torch.Tensor, labels: torch.Tensor) -> dict[str, float | None]:
    """AUC and normalized entropy are `None` if the labels are all alike.

    Normalized entropy is the log loss over that of always predicting these labels' mean.
    """
    logits, labels = logits.double(), labels.double()
    logloss, rate = binary_cross_entropy_with_logits(logits, labels).item(), labels.mean().item()
    if rate in (0, 1):
        return {"auc": None, "logloss": logloss, "normalized_entropy": None}
    entropy = -rate * math.log(rate) - (1 - rate) * math.log1p(-rate)
    auc = binary_auroc(logits.sigmoid(), labels.long()).item()
    return {"auc": auc, "logloss": logloss, "normalized_entropy": logloss / entropy}
