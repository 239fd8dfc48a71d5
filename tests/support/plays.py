"""A small event log, runs of it, and what `tpurec recommend` gives for some histories."""

import collections
import csv

import numpy as np
import torch

import tpurec
from tpurec.training.job import run_job
from tpurec.training.recommendation import recommend_files

SONGS = [*map(str, range(100, 137)), "007", "Été, encore", 'a"b', "A"]
LENGTH, START = 6, 1_700_000_000


def write(path, histories):
    with open(path, "w", newline="") as file:
        events = ([user, *event] for user, own in histories.items() for event in own)
        csv.writer(file).writerows([["user", "song", "played"], *events])
    return path


def drawn(users, most, seed):
    """Histories of (song, time), out of order, with repeats and with equal times."""
    random = np.random.default_rng(seed)
    return {
        f"u{user}": [
            (SONGS[random.integers(len(SONGS))], START + 4 ** int(random.integers(10)))
            for _ in range(random.integers(1, most))
        ]
        for user in range(users)
    }


def trained(folder, model):
    data = write(folder / "plays.csv", drawn(80, 14, 0))
    columns = {"task": "next-item", "user": "user", "item": "song", "time": "played"}
    sizes = {"embedding_dim": 8, "max_history": LENGTH, "layers": 1, "max_steps": 3, "devices": 1}
    run = folder / model
    run_job(tpurec.JobSettings(model, data=(str(data),), **columns, **sizes, out=str(run)))
    return run


def recommended(run, histories, k):
    """For each user, the items and their scores."""
    data, output = write(run.with_name("asked.csv"), histories), run.with_name("found.csv")
    recommend_files(run, [data], output, k, devices=1)
    found = collections.defaultdict(lambda: ([], []))
    with open(output, newline="") as file:
        for row in csv.DictReader(file):
            found[row["user"]][0].append(row["item"])
            found[row["user"]][1].append(float(row["score"]))
    return found


def query(model, ids, history):
    """In eager PyTorch: the query of a history, and the rows of its items."""
    times = {}
    for song, time in sorted(history, key=lambda event: event[1]):
        if song in ids:
            times.setdefault(ids.index(song), time)
    inputs = [torch.tensor([list(own)[-LENGTH:]]) for own in (times, times.values())]
    is_timed = model.config["model"] == "hstu"
    with torch.no_grad():
        return model(inputs[0], times=inputs[1] if is_timed else None)[:, -1], list(times)
