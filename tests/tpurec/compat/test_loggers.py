"""What `compat.loggers` takes for granted."""

import logging

from torch.fx import _symbolic_trace

from tpurec.compat.loggers import quiet_torchrec


def test_the_tracer_s_logger_keeps_only_errors(monkeypatch):
    logger = _symbolic_trace.log
    monkeypatch.setattr(logger, "filters", [])
    quiet_torchrec()
    records = [logging.makeLogRecord({"levelno": n}) for n in (logging.WARNING, logging.ERROR)]
    assert [bool(logger.filter(record)) for record in records] == [False, True]
