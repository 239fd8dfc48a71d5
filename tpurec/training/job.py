"""Trains a model on a click log, and scores it on held-out rows.

Torch and jax load only once the data has been checked, so that bad input is refused at once.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tpurec.compat.loggers import quiet_torchrec
from tpurec.embeddings.runtime import processes
from tpurec.training.inputs.columns.encodings import Encoding
from tpurec.training.inputs.columns.roles import Columns
from tpurec.training.model.configs import make_config
from tpurec.training.notes import Track, say, untracked
from tpurec.training.run_folder.folder import RunFolder, check_same_job
from tpurec.training.scoring.doubts import doubt_metrics
from tpurec.training.settings import JobSettings
from tpurec.training.splits import Splits, for_testing, learn_encoding, open_splits
from tpurec.training.warm_start import EarlierRun

__all__ = ["JobSettings", "Track", "run_job"]


def run_job(settings: JobSettings, track: Track = untracked) -> dict[str, Any]:
    """What `tpurec train` does. With several processes, each calls this after `tpurec.init()`.

    All get the fields of `tpurec train --json`, and also `calibration`, `idle_share` and
    `model_step`, the step whose weights were scored.

    Raises:
        Stopped: SIGTERM came, and a checkpoint has been saved.
        ConnectionError: another process has died.

    Example:
        >>> from pathlib import Path
        >>> from tpurec.training.job import JobSettings, run_job
        >>> _ = Path("ads.csv").write_text("clicked,country\\n" + "1,Peru\\n0,Chad\\n" * 10)
        >>> result = run_job(JobSettings(data=("ads.csv",), batch_size=8, devices=2))
        >>> result["train_rows"], result["test_rows"], result["steps"]
        (16, 4, 2)
    """
    # Where a step fails because a peer has died, telling the peers of it gives the real cause.
    with processes.before_exchange(), _folder_of(settings) as folder:
        is_taken = processes.from_first("look for a run", folder is not None and folder.has_run())
        if is_taken and not (settings.resume or settings.overwrite):
            raise FileExistsError(
                f"{settings.out} holds a run already. Go on with it by --resume, replace it by "
                "--overwrite, or choose another --out."
            )
        is_new = not (is_taken and settings.resume)
        with processes.together("read the runs"):
            saved = None if is_new or folder is None else folder.read_run()
            has_model = folder is not None and not is_new and bool(folder.saved_steps())
            earlier = EarlierRun.open(settings) if settings.init_from and not has_model else None
        splits = open_splits(settings, saved, earlier.saved if earlier else None)
        reading = splits.train.reading
        job: dict[str, Any] = {"settings": settings.steering() | reading.flags()}
        job |= {"data": splits.identity(), "reading": reading.to_json()}
        check_same_job("Cannot join process 0", processes.from_first("compare jobs", job), job)
        if earlier:
            processes.check_equal("find a model", earlier.identity, "the run in --init-from")
        if saved is None:
            job |= _begin(splits, settings, earlier)
        else:
            with processes.together("check the run"):
                check_same_job(f"Cannot resume the run in {settings.out}", saved, job)
                if earlier and earlier.identity != saved["started_from"]:
                    raise ValueError(
                        f"{settings.init_from} is not the run that {settings.out} started from. "
                        "Give that one, or start again with --overwrite."
                    )
            job = saved
            say(str(Columns.of_run(saved)))
        for warning in job.get("warnings", ()):
            say(f"Warning: {warning}")
        return _train(job, is_new, splits, settings, folder, earlier, track)


def _begin(splits: Splits, settings: JobSettings, earlier: EarlierRun | None) -> dict[str, object]:
    """What a new run keeps beside its settings and data."""
    encoding, vocabularies, warnings = learn_encoding(splits, settings, earlier)
    if earlier:
        config = earlier.config_for(encoding, settings)
        say(earlier.describe_growth(encoding))
    else:
        assert settings.model and settings.embedding_dim
        config = make_config(settings.model, settings.embedding_dim, encoding)
    return {
        "started_from": earlier.identity if earlier else None,
        "warnings": warnings,
        "config": config,
        "histories": [vocabulary.history() for vocabulary in vocabularies],
    }


def _train(
    job: dict[str, Any],
    is_new: bool,
    splits: Splits,
    settings: JobSettings,
    folder: RunFolder | None,
    earlier: EarlierRun | None,
    track: Track,
) -> dict[str, Any]:
    encoding = Encoding.from_json(job["config"]["encoding"])
    encoding = replace(encoding, columns=for_testing(encoding.columns, splits, settings))
    quiet_torchrec()
    from tpurec.dense.precision import commands_precision
    from tpurec.embeddings.runtime.mesh import devices_present, use_devices
    from tpurec.training.loop.trainer import Trainer

    devices = settings.devices * processes.count() if settings.devices else len(devices_present())
    processes.check_equal("choose a precision", settings.precision, "--precision")
    with use_devices(devices), commands_precision(settings.precision):
        trainer = Trainer(job["config"], splits, settings, folder, earlier)
        with processes.together("begin the run"):
            if folder is not None and not processes.rank():
                folder.take_over()
                if is_new:  # only now, so that a job that cannot start replaces nothing
                    folder.begin(job)
        model_step = trainer.train(track)
        tested = replace(trainer.evaluator, encoding=encoding).score(splits.test, track, "Testing")
    progress, steps = trainer.progress, None if settings.init_from else model_step
    for warning in doubt_metrics(tested.tasks, len(splits.test), steps):
        say(f"Warning: {warning}")
    trainer.board.add(progress.step, "test", tested.scalars())
    trainer.board.flush()
    result = {
        "train_rows": splits.train_rows,
        "test_rows": len(splits.test),
        "steps": progress.step,
        **tested.summary(),
        "samples_per_second": progress.rate,
        "devices": devices,
        "model_step": model_step,
        "idle_share": trainer.idle_share,
    }
    with processes.together("write the result"):
        if folder is not None and settings.out and not processes.rank():
            from tpurec.training.run_folder.curves import draw_curves

            folder.write_result(result)
            draw_curves(folder.curves, progress, model_step, tested.logloss, tested.first)
    return processes.from_first("share the result", result)


@contextlib.contextmanager
def _folder_of(settings: JobSettings) -> Iterator[RunFolder | None]:
    if settings.out is None and not settings.patience:
        yield None
        return
    if settings.out is None and processes.count() > 1:
        raise ValueError("With several processes --patience needs --out, to keep the best model.")
    with contextlib.ExitStack() as stack:
        folder = RunFolder(settings.out or stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(folder.locked())
        yield folder
