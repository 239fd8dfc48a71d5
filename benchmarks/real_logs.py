"""The AUC of `tpurec train --label` alone on public click logs, and of a chain of `--init-from`.

LOGS is a folder with the files that docs/performance.md names, and DATA has movielens/ratings.csv.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from pyarrow import csv

from tpurec.training.inputs.columns.choices import Choices
from tpurec.training.job import JobSettings, run_job

LABELS = {
    "u.data": "column_3>=4",
    "ml-100k.inter": "rating>=4",
    "train_sample.csv": "is_attributed",
    "frappe.validation.libfm": "column_1>0",
}
PERIODS = 10


def chain(ratings: Path, folder: Path) -> tuple[float, float]:
    """On the last period: one run over all the others, and a run for each of them."""
    table = csv.read_csv(ratings).sort_by("timestamp")
    *periods, last = (str(folder / f"{period}.csv") for period in range(PERIODS))
    parts = np.array_split(np.arange(len(table)), PERIODS)
    for path, rows in zip([*periods, last], parts, strict=True):
        csv.write_csv(table.take(rows), path)
    whole = JobSettings(data=tuple(periods), test=(last,), columns=Choices("rating>=4"))
    earlier = None
    for path in periods:
        result = run_job(replace(whole, data=(path,), init_from=earlier, out=f"{path}.run"))
        earlier = f"{path}.run"
    return run_job(whole)["auc"], result["auc"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path)
    parser.add_argument("data", type=Path)
    given = parser.parse_args()
    for name, label in LABELS.items():
        result = run_job(JobSettings(data=(str(given.logs / name),), columns=Choices(label)))
        print(f"{name}: {result['auc']:.3f}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        whole, chained = chain(given.data / "movielens" / "ratings.csv", Path(folder))
    print(f"One run: {whole:.3f}; a chain: {chained:.3f}")


if __name__ == "__main__":
    main()
