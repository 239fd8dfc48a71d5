import math

import pytest
import torch

from tpurec.training.metrics import score


def test_scores_worked_out_by_hand():
    probabilities, labels = torch.tensor([0.8, 0.5, 0.5, 0.2]), torch.tensor([1, 1, 0, 0])
    logloss = -math.log(0.8 * 0.5) / 2
    expected = {"auc": 3.5 / 4, "logloss": logloss, "normalized_entropy": logloss / math.log(2)}
    assert score(probabilities.logit(), labels) == pytest.approx(expected)


def test_labels_that_are_all_alike_have_no_auc():
    assert score(torch.zeros(3), torch.ones(3))["auc"] is None
