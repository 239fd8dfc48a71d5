"""Whether a running vLLM or SGLang server gives the items of `tpurec recommend`.

tpurec export run -o model
tpurec recommend run --data events.csv -o next.csv --verbatim
vllm serve model --dtype float32
python benchmarks/engines.py model events.csv next.csv http://localhost:8000
"""

import argparse
import csv
import json
import statistics
import time
from collections import defaultdict

from tpurec.generative.client import Client


def by_user(path, column):
    groups = defaultdict(list)
    with open(path, newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            groups[row[column]].append(row)
    return groups


def compare(args):
    client = Client(args.export, args.url, args.engine, args.model)
    events, expected = by_user(args.events, args.user), by_user(args.recommended, "user")
    users = list(expected)[:: -(-len(expected) // args.users)]
    same, shared, gaps, seconds = [], [], [], []
    for user in users:
        own = events[user]
        if args.time:
            own.sort(key=lambda row: float(row[args.time]))
        ours = {row["item"]: float(row["score"]) for row in expected[user]}
        start = time.perf_counter()
        result = client.recommend([row[args.item] for row in own], len(ours))
        seconds.append(time.perf_counter() - start)
        theirs = dict(zip(result["item"], result["score"].tolist(), strict=True))
        same.append(list(ours) == list(theirs))
        shared.append(len(both := ours.keys() & theirs.keys()) / len(ours))
        gaps += [abs(ours[item] - theirs[item]) for item in both]
    return {
        "users": len(users),
        "identical_lists": statistics.fmean(same),
        "shared_items": statistics.fmean(shared),
        "largest_score_difference": max(gaps, default=None),
        "median_seconds": statistics.median(seconds),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("export", "events", "recommended", "url"):
        parser.add_argument(name)
    parser.add_argument("--engine", choices=["vllm", "sglang"], default="vllm")
    parser.add_argument("--model", help="the name under which it is served")
    parser.add_argument("--user", default="user")
    parser.add_argument("--item", default="item")
    parser.add_argument("--time", help="a column of numbers, if the events are not in order")
    parser.add_argument("--users", type=int, default=200, help="the most to ask for")
    print(json.dumps(compare(parser.parse_args())))
