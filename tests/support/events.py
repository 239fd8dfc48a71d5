"""Event logs in which each item tends to be followed by the same few."""

import csv

import numpy as np


def browsing(users=60, items=40, seed=0):
    """Rows of a user, an item and a time, in order. Some users have one or two events."""
    random, rows = np.random.default_rng(seed), []
    for user in range(users):
        item, time = random.integers(items), 1_700_000_000
        for _ in range(random.integers(1, 13)):
            rows.append((f"u{user}", f"i{item}", time))
            item = (item + random.choice([1, 1, 1, 2])) % items
            time += int(10 ** random.uniform(0, 6))
    return rows


def write_events(path, rows, header=("user", "item", "at")):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return str(path)


def by_user(rows):
    histories = {}
    for user, *event in rows:
        histories.setdefault(user, []).append(event)
    return histories
