"""Writes a trained model's click probability for each row of some files."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv
from scipy.special import expit

from tpurec.embeddings import processes
from tpurec.training.files import replacing
from tpurec.training.folders import RunFolder
from tpurec.training.inputs.datasets import open_dataset
from tpurec.training.inputs.encodings import Encoding, check_sources
from tpurec.training.inputs.locations import is_uri, locate
from tpurec.training.notes import Track, quiet_torchrec, untracked

BATCH_SIZE = 1024


def predict_files(
    directory: Path,
    patterns: Sequence[str],
    output: Path,
    batch_size: int = BATCH_SIZE,
    devices: int | None = None,
    track: Track = untracked,
) -> int:
    """Returns the number of rows. `output` appears only once it is whole."""
    if max(processes.count(), int(os.environ.get("WORLD_SIZE", 1))) > 1:
        raise ValueError(
            "Prediction runs in one process, which loads a run from any number. To share the "
            "work, start one for each part of the files, without torchrun."
        )
    _check_output(output, directory, patterns)
    config = RunFolder(directory).read_run()["config"]
    encoding = Encoding.from_json(config["encoding"]).without_labels()
    data = open_dataset(patterns, encoding.columns.names)
    check_sources(data, encoding.columns)

    quiet_torchrec()
    from tpurec.embeddings.mesh import devices_present, use_devices
    from tpurec.step.compiled import compile
    from tpurec.training.evaluation import Evaluator
    from tpurec.training.models import click_loss
    from tpurec.training.runs import open_run

    with use_devices(devices or devices_present()), replacing(output) as file:
        step = compile(open_run(directory).model, loss_fn=click_loss)
        file.write(b"probability\n")
        evaluator = Evaluator(step, encoding, min(batch_size, len(data)))
        for _, logits in evaluator.predict(data, track, "Predicting"):
            if np.isnan(logits).any():
                raise FloatingPointError("The model predicts NaN; look for a huge dense value.")
            table = pa.table({"probability": expit(logits)})
            csv.write_csv(table, file, csv.WriteOptions(include_header=False))
    return len(data)


def _check_output(output: Path, directory: Path, patterns: Sequence[str]) -> None:
    if is_uri(str(output).replace(":/", "://")) or not output.parent.is_dir():
        raise ValueError(f"Cannot write {output}. Give a path in a folder that exists.")
    if output.exists() and (not output.is_file() or output.parent == Path("/dev")):
        raise ValueError(f"Cannot write {output}, which is not a plain file.")
    read = [*(Path(own.path) for own in locate(patterns)), *directory.glob("*.json")]
    if output.resolve() in {path.resolve() for path in read}:
        raise ValueError(f"-o would overwrite {output}, which is read. Choose another name.")
