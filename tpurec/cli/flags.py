"""The flags that several commands share, and how the commands join their hosts and print."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, TypeVar

from rich import progress
from rich.console import Console
from typer import Argument, Option, echo
from typer.core import TyperCommand

from tpurec.embeddings.runtime import processes
from tpurec.training.notes import escaped

MAX_CPU_DEVICES = 64
MAX_COUNT = 2**31

_Item = TypeVar("_Item")

Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Devices = Annotated[
    int | None,
    Option(min=1, max=MAX_COUNT, help="Use this many devices; on CPU, make a mesh of them."),
]
Precision = Annotated[
    str | None,
    Option(
        metavar="highest|high|medium",
        help="Of matrix products. Default: medium on a TPU, and else highest.",
    ),
]
Separator = Annotated[
    str | None,
    Option(metavar="TEXT", help=r"Between the cells of text files, such as , or :: or \t."),
]
Header = Annotated[
    bool | None,
    Option("--header/--no-header", help="Whether text files have one. Default: inferred."),
]
MoreData = Annotated[list[str] | None, Argument(hidden=True, metavar="")]
"""The files after the first that follow --data, as a shell's glob gives them."""


class FileLists(TyperCommand):
    """A command that reads `--data a b --test c d` as two lists, as a shell's globs arrive."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lists = {name for option in self.params if option.multiple for name in option.opts}
        spelled: list[str] = []
        flag = ""
        for argument in args:
            if argument.startswith("-"):
                flag = argument.partition("=")[0]
            elif flag in lists and spelled[-1] != flag:
                spelled.append(flag)
            spelled.append(argument)
        return super().parse_args(ctx, spelled)


def data_files(data: list[str] | None, more: list[str] | None) -> tuple[str, ...]:
    if more and len(data or ()) != 1:
        raise ValueError(f"Unexpected argument {more[0]}. Write: --data FILE [FILE ...].")
    return (*(data or ()), *(more or ()))


def request_devices(devices: int | None) -> None:
    """This must come before jax is imported."""
    if devices is not None:
        os.environ["JAX_NUM_CPU_DEVICES"] = str(min(devices, MAX_CPU_DEVICES))


@contextlib.contextmanager
def on_all_hosts(always: bool = False) -> Iterator[None]:
    """Join torchrun's processes or a pod's hosts. Stdout is kept for process 0's result.

    Args:
        always: join a pod even where JAX_PLATFORMS keeps off its chips.
    """
    may_use_tpu = "tpu" in (os.environ.get("JAX_PLATFORMS") or "tpu")
    if always or may_use_tpu or "WORLD_SIZE" in os.environ:
        with stdout_to_stderr():
            from tpurec.cluster import init

            init()
    try:
        with stdout_to_stderr():
            yield
    except ConnectionError as error:
        if processes.count() == 1:
            raise
        print(escaped(f"Error: {error}"), file=sys.stderr, flush=True)
        os._exit(1)  # exit handlers would try to reach the lost process


def show(text: str, err: bool = False) -> None:
    if not processes.rank():
        echo(escaped(text), err=err)


def track(items: Iterable[_Item], total: int, description: str) -> Iterable[_Item]:
    if processes.rank():
        return items
    return progress.track(items, description, total, console=Console(stderr=True))


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keeps stdout for the result, whatever a user's model or a native library prints."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
