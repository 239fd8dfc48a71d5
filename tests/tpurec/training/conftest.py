import json
import sys

import pytest

from tpurec.cli.main import main


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the command in this process. Gives its JSON, if any, or raises `SystemExit`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")  # which --devices sets

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tpurec", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        printed, run.stderr = capsys.readouterr()
        if stop.value.code:
            assert printed == ""
            raise stop.value
        return json.loads(printed) if "--json" in arguments else printed

    return run
