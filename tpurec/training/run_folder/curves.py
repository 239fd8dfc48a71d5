"""A run's curves, as one picture."""

import io

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tpurec.training.run_folder.checkpointing import Progress
from tpurec.training.scoring.metrics import Scores


def click_curves(progress: Progress, model_step: int, test_loss: float, test: Scores) -> bytes:
    """The losses are means over the labels, and the calibration is that of `test`, the first."""
    figure = _figure()
    learning, calibration = figure.axes
    _draw_training(learning, progress, "log loss")
    _draw_held_out(learning, progress.validations, model_step, test_loss)
    _draw_calibration(calibration, test, test.summary()["calibration"])
    return _as_png(figure)


def next_item_curves(progress: Progress, model_step: int, test: float, popular: float) -> bytes:
    figure = _figure()
    learning, ranking = figure.axes
    _draw_training(learning, progress, "cross entropy")
    _draw_held_out(ranking, [(at, -cost) for at, cost in progress.validations], model_step, test)
    ranking.axhline(popular, linestyle="--", color="grey", label="test: the most popular items")
    ranking.set(title="Ranking against all items", xlabel="step", ylabel="NDCG@10", xlim=(0, None))
    return _as_png(figure)


def _figure() -> Figure:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    figure.subplots(1, 2)
    return figure


def _as_png(figure: Figure) -> bytes:
    for axes in figure.axes:
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(picture := io.BytesIO(), format="png", dpi=110)
    return picture.getvalue()


def _draw_training(axes: Axes, progress: Progress, name: str) -> None:
    losses = list(progress.losses)
    if progress.recent:
        losses.append((progress.step, sum(progress.recent) / len(progress.recent)))
    axes.plot(*zip(*losses, strict=True), ".-", markersize=3, linewidth=1, label="training")
    axes.set(title="Learning", xlabel="step", ylabel=name, xlim=(0, None))
    axes.locator_params("x", integer=True)


def _draw_held_out(
    axes: Axes, validations: list[tuple[int, float]], model_step: int, test: float
) -> None:
    if validations:
        axes.plot(*zip(*validations, strict=True), "o-", color="C1", label="validation")
    label = f"test: {test:.4f} after step {model_step:,}"
    axes.plot(model_step, test, "*", color="C3", markersize=13, label=label)


def _draw_calibration(axes: Axes, test: Scores, ratio: float | None) -> None:
    predicted, real = test.calibration_curve()
    top = 1.05 * max(predicted.max(), real.max(), 1e-6)
    axes.plot([0, top], [0, top], "--", color="grey", linewidth=1, label="perfect")
    axes.plot(predicted, real, "o-", color="C3", label="tenths of the test rows")
    title = "Calibration" if ratio is None else f"Calibration: predicted over real is {ratio:.3f}"
    axes.set(title=title, xlabel="predicted rate of label 1", ylabel="real rate of label 1")
