"""The learning and calibration curves, as one picture."""

import io

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tpurec.buckets import AnyPath
from tpurec.files import write_whole
from tpurec.training.run_folder.checkpointing import Progress
from tpurec.training.scoring.metrics import Scores


def draw_curves(
    path: AnyPath, progress: Progress, model_step: int, test_loss: float, test: Scores
) -> None:
    """The losses are means over the labels, and the calibration is that of `test`, the first."""
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    learning, calibration = figure.subplots(1, 2)
    _draw_learning(learning, progress, model_step, test_loss)
    _draw_calibration(calibration, test, test.summary()["calibration"])
    for axes in (learning, calibration):
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(picture := io.BytesIO(), format="png", dpi=110)
    write_whole(path, picture.getvalue())


def _draw_learning(axes: Axes, progress: Progress, model_step: int, test_loss: float) -> None:
    losses = list(progress.losses)
    if progress.recent:
        losses.append((progress.step, sum(progress.recent) / len(progress.recent)))
    axes.plot(*zip(*losses, strict=True), ".-", markersize=3, linewidth=1, label="training")
    if progress.validations:
        axes.plot(*zip(*progress.validations, strict=True), "o-", label="validation")
    label = f"test: {test_loss:.4f} after step {model_step:,}"
    axes.plot(model_step, test_loss, "*", color="C3", markersize=13, label=label)
    axes.set(title="Learning", xlabel="step", ylabel="log loss", xlim=(0, None))
    axes.locator_params("x", integer=True)


def _draw_calibration(axes: Axes, test: Scores, ratio: float | None) -> None:
    predicted, real = test.calibration_curve()
    top = 1.05 * max(predicted.max(), real.max(), 1e-6)
    axes.plot([0, top], [0, top], "--", color="grey", linewidth=1, label="perfect")
    axes.plot(predicted, real, "o-", color="C3", label="tenths of the test rows")
    title = "Calibration" if ratio is None else f"Calibration: predicted over real is {ratio:.3f}"
    axes.set(title=title, xlabel="predicted rate of label 1", ylabel="real rate of label 1")
