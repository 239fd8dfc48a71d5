"""The `tpurec` command. Commands import torch and jax only once they need them."""

import sys

import typer

from tpurec.cli.devices import calibrate, selftest
from tpurec.cli.export import export
from tpurec.cli.flags import FileLists
from tpurec.cli.planning import plan, size
from tpurec.cli.serve import serve
from tpurec.cli.train import predict, recommend, train
from tpurec.training.notes import escaped

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (plan, size, train, predict, recommend, export, serve, selftest, calibrate):
    app.command(cls=FileLists if command is train else None)(command)


@app.callback()
def describe() -> None:
    """TorchRec models on TPU."""


def main() -> None:
    try:
        app()
    except (ValueError, OSError, NotImplementedError, FloatingPointError, ImportError) as error:
        sys.exit(escaped(f"Error: {error}"))
