import math

import pytest
import torch
from torch.nn.functional import binary_cross_entropy
from torchmetrics.functional.classification import binary_auroc

from tpurec.training.scoring.metrics import Scores


def score(logits, labels):
    scores = Scores()
    scores.add(logits.numpy(), labels.float().numpy(), torch.ones(len(labels)).numpy())
    return scores.summary()


def test_scores_worked_out_by_hand():
    probabilities, labels = torch.tensor([0.8, 0.5, 0.5, 0.2]), torch.tensor([1, 1, 0, 0])
    logloss = -math.log(0.8 * 0.5) / 2
    expected = {"auc": 3.5 / 4, "logloss": logloss, "normalized_entropy": logloss / math.log(2)}
    assert score(probabilities.logit(), labels) == pytest.approx(expected | {"calibration": 1})


def test_labels_that_are_all_alike_have_no_auc():
    assert score(torch.zeros(3), torch.ones(3))["auc"] is None


@pytest.mark.parametrize(("distinct", "tolerance"), [(2**20, 1e-6), (2000, 2e-4)])
def test_a_weight_counts_as_so_many_rows(monkeypatch, distinct, tolerance):
    monkeypatch.setattr("tpurec.training.scoring.metrics.MAX_DISTINCT", distinct)
    monkeypatch.setattr("tpurec.training.inputs.columns.tallies._MIN_PENDING", 100)
    logits, weights = (torch.randn(9000) * 3).round(decimals=3), torch.randint(4, (9000,))
    labels, scores = torch.bernoulli((logits - 1).sigmoid()), Scores()
    for part in zip(*(x.split(700) for x in (logits, labels, weights)), strict=True):
        scores.add(*(x.numpy() for x in part))
    chances, labels = (x.double().repeat_interleave(weights) for x in (logits.sigmoid(), labels))
    summary = scores.of_all_processes().summary()
    assert summary["auc"] == pytest.approx(
        binary_auroc(chances, labels.long()).item(), abs=tolerance
    )
    assert summary["logloss"] == pytest.approx(
        binary_cross_entropy(chances, labels).item(), rel=1e-5
    )
    assert summary["calibration"] == pytest.approx(float(chances.sum() / labels.sum()))
    predicted, real = scores.calibration_curve()
    assert real == pytest.approx((torch.tensor(predicted).logit() - 1).sigmoid().numpy(), abs=0.05)
