"""Warnings for metrics that cannot mean anything."""

from collections.abc import Mapping
from typing import Any

TOO_FEW_STEPS, FEW_STEPS = 20, 200
PERFECT_AUC = 0.999

_ROWS_FOR_CHANCE = 100


def doubt_metrics(
    tasks: Mapping[str, Mapping[str, Any]], test_rows: int, steps: int | None
) -> list[str]:
    """`steps` are those that the model has had since its weights were random, if that is known."""
    doubts = []
    for label, metrics in tasks.items():
        if metrics["auc"] is None:
            doubts.append(
                f"The label {label} has one class in all test rows, so they give no AUC. The test "
                "rows are the last ones: if the data is sorted by its label, shuffle it, or give "
                "--test."
            )
        elif metrics["auc"] >= PERFECT_AUC and test_rows >= _ROWS_FOR_CHANCE:
            doubts.append(
                f"The AUC of {label} is all but perfect, which mostly means a leak. Look for a "
                "column that is known only after the label, to --ignore, and for test rows that "
                "repeat training rows."
            )
    is_useless = any((metrics["normalized_entropy"] or 0) >= 1 for metrics in tasks.values())
    if steps is not None and steps < (FEW_STEPS if is_useless else TOO_FEW_STEPS):
        doubts.append(
            f"{steps} step(s) are too few to learn from, so the metrics say little. Raise "
            "--epochs, lower --batch-size, or give more rows."
        )
    return doubts
