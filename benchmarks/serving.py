"""Compares `tpurec serve` with stock TorchRec behind the same web server, on a Criteo DLRM.

The servers take turns, on loopback, and every score is compared with `tpurec predict`'s. The last
part needs MLPerf's load generator: pip install mlcommons-loadgen
"""

import argparse
import asyncio
import itertools
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import uvloop
from serving_load import (
    TOLERANCE,
    TPUREC,
    Client,
    Server,
    as_inputs,
    post,
    read_cells,
    scores_in,
    started,
    trained,
)
from turns import milliseconds, print_header, print_row

CLIENTS = 32
CONNECTIONS = 256
CANDIDATES = 500
TURNS = 5
HALVINGS = 4
FEWEST_QUERIES = 500  # with far fewer, LoadGen accepts no p99
PARTS = ("rows", "candidates", "loadgen")

Case = tuple[bytes, np.ndarray]
"""A request, and its scores."""


class Contender:
    """A server, with a client that keeps the replies, to check them while no clock runs."""

    def __init__(self, server: Server) -> None:
        self.server, self.client = server, Client(server.port)
        self.worst = 0.0
        self._replies: list[tuple[int, bytes, np.ndarray]] = []

    async def ask(self, case: Case) -> None:
        self._replies.append((*await self.client.send(case[0]), case[1]))

    def check(self) -> int:
        """Returns the number of replies since the last check."""
        replies, self._replies = self._replies, []
        for status, reply, expected in replies:
            if status != 200:
                sys.exit(f"A request got {status}: {reply!r}")
            scores = np.reshape(scores_in(reply), expected.shape)
            if not (error := np.abs(scores - expected).max()) <= TOLERANCE:
                sys.exit(f"A score is off by {error}.")
            self.worst = max(self.worst, error)
        return len(replies)

    async def saturate(self, cases: Iterator[Case], seconds: float) -> tuple[int, float, float]:
        """The requests that the clients had answered, the time, and the server's CPU time."""

        async def keep_asking() -> None:
            while time.perf_counter() < began + seconds:
                await self.ask(next(cases))

        cpu, began = self.server.cpu_seconds(), time.perf_counter()
        await asyncio.gather(*(keep_asking() for _ in range(CLIENTS)))
        took, cpu = time.perf_counter() - began, self.server.cpu_seconds() - cpu
        return self.check(), took, cpu


def cases_of(cells: np.ndarray, scores: np.ndarray, rows: int) -> list[Case]:
    slices = (slice(start, start + rows) for start in range(0, len(cells) - rows + 1, rows))
    return [(post(as_inputs(cells[own])), scores[own]) for own in itertools.islice(slices, 10_000)]


async def single_rows(both: dict[str, Contender], cases: list[Case], seconds: float) -> None:
    turns = {name: [] for name in both}
    for _ in range(1 + TURNS):  # the first warms up
        for name, contender in both.items():
            turns[name].append(await contender.saturate(itertools.cycle(cases), seconds))
    print_header(f"{CLIENTS} clients of single rows", "Requests a second", "For each CPU second")
    rates = []
    for name, own in turns.items():
        requests, took, cpu = np.sum(own[1:], axis=0)
        rates.append([requests / cpu, *(turn[0] / turn[2] for turn in own[1:])])
        print_row(name, f"{requests / took:,.0f}", f"{requests / cpu:,.0f}")
    ratio, *by_turn = np.divide(*rates)
    print_row("Ratio", "", f"**{ratio:.1f}x**, {min(by_turn):.1f}x to {max(by_turn):.1f}x by turn")


async def candidates(both: dict[str, Contender], cases: list[Case], requests: int) -> None:
    seconds, warm_up = {name: [] for name in both}, 20
    for case in itertools.islice(itertools.cycle(cases), warm_up + requests):
        for name, contender in both.items():
            began = time.perf_counter()
            await contender.ask(case)
            seconds[name].append(time.perf_counter() - began)
    print_header(f"One client of {CANDIDATES} rows", "Median", "p99")
    for name, own in seconds.items():
        both[name].check()
        print_row(name, *map(milliseconds, np.percentile(own[warm_up:], [50, 99])))


async def loadgen_run(
    contender: Contender, cases: list[Case], rate: float, latency_ms: float, seconds: float
) -> dict[str, str]:
    """The fields of LoadGen's summary of one run of its Server scenario."""
    import mlperf_loadgen as lg

    loop, pending, failures = asyncio.get_running_loop(), set(), []

    async def answer(sample: int, case: Case) -> None:
        try:
            await contender.ask(case)
        except (OSError, EOFError) as error:
            failures.append(error)
        lg.QuerySamplesComplete([lg.QuerySampleResponse(sample, 0, 0)])

    def start(sample: int, case: Case) -> None:
        pending.add(task := loop.create_task(answer(sample, case)))
        task.add_done_callback(pending.remove)

    def issue(samples: list[Any]) -> None:
        for sample in samples:
            loop.call_soon_threadsafe(start, sample.id, cases[sample.index])

    settings, logs = lg.TestSettings(), lg.LogSettings()
    settings.scenario, settings.mode = lg.TestScenario.Server, lg.TestMode.PerformanceOnly
    settings.server_target_qps, settings.min_duration_ms = rate, int(seconds * 1e3)
    settings.server_target_latency_ns = int(latency_ms * 1e6)
    settings.server_target_latency_percentile = 0.99
    settings.min_query_count = FEWEST_QUERIES
    settings.server_max_async_queries = (
        CONNECTIONS  # ends a hopeless run before the server sheds load
    )
    system = lg.ConstructSUT(issue, lambda: None)
    library = lg.ConstructQSL(len(cases), len(cases), lambda _: None, lambda _: None)
    with tempfile.TemporaryDirectory() as folder:
        logs.log_output.outdir, logs.enable_trace = folder, False
        await asyncio.to_thread(lg.StartTestWithLogSettings, system, library, settings, logs)
        lines = Path(folder, "mlperf_log_summary.txt").read_text().splitlines()
    lg.DestroyQSL(library)
    lg.DestroySUT(system)
    if failures:
        raise failures[0]
    contender.check()
    return {key.strip(): value.strip() for key, _, value in (own.partition(":") for own in lines)}


async def loadgen(
    both: dict[str, Contender], cases: list[Case], latency_ms: float, seconds: float
) -> None:
    """Bisects between no load and each server's rate under saturation."""
    print_header(f"LoadGen, p99 within {latency_ms:g} ms", "Rate", "p99", "Result")
    for name, contender in both.items():
        await contender.client.connect(CONNECTIONS)
        requests, took, _ = await contender.saturate(itertools.cycle(cases), 1)
        low, high = 0, round(requests / took)
        for _ in range(HALVINGS):
            if (rate := (low + high) // 2) * seconds < FEWEST_QUERIES:
                print_row(name, f"{rate:,}", "", "needs more --loadgen-seconds")
                break
            summary = await loadgen_run(contender, cases, rate, latency_ms, seconds)
            tail = int(summary["99.00 percentile latency (ns)"]) / 1e9
            print_row(name, f"{rate:,}", milliseconds(tail), summary["Result is"])
            low, high = (rate, high) if summary["Result is"] == "VALID" else (low, rate)
        print_row(name, f"**{low or 'none'}**", "", "the highest that was accepted")


async def compare(given: argparse.Namespace, scores: np.ndarray, *servers: Server) -> None:
    both = dict(zip(["tpurec", "TorchRec"], map(Contender, servers), strict=True))
    cells = read_cells(given.criteo)
    singles = cases_of(cells, scores, 1)
    for server in servers:
        server.wait_until_ready()
    if "rows" in given.parts:
        await single_rows(both, singles, given.turn_seconds)
    if "candidates" in given.parts:
        await candidates(both, cases_of(cells, scores, CANDIDATES), given.requests)
    if "loadgen" in given.parts:
        await loadgen(both, singles, given.latency_ms, given.loadgen_seconds)
    print()
    for name, contender in both.items():
        contender.client.close()
        print(f"{name}'s scores are within {contender.worst:.1e} of `tpurec predict`'s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("criteo", type=Path, help="a log in Criteo's layout")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--turn-seconds", type=float, default=2, help="with single rows")
    parser.add_argument("--requests", type=int, default=1000, help="of candidates, to each server")
    parser.add_argument("--latency-ms", type=float, default=50, help="LoadGen's bound on p99")
    parser.add_argument("--loadgen-seconds", type=float, default=8, help="of each of its runs")
    parser.add_argument("--torch-threads", type=int, default=1, help="of stock TorchRec")
    parser.add_argument("--models", type=Path, help="a folder that keeps them for the next run")
    given = parser.parse_args()
    if "loadgen" in given.parts:
        try:
            import mlperf_loadgen  # noqa: F401
        except ImportError:
            parser.error("run `pip install mlcommons-loadgen`, or give --parts rows candidates")
    stock = [sys.executable, Path(__file__).with_name("stock_server.py")]
    with tempfile.TemporaryDirectory() as scratch:
        model = trained(given.criteo, given.models or Path(scratch), 0)
        with (
            started(*TPUREC, "serve", model.export) as ours,
            started(*stock, model.export, "--threads", given.torch_threads) as theirs,
        ):
            uvloop.run(compare(given, model.scores, ours, theirs))


if __name__ == "__main__":
    main()
