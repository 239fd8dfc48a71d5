"""What `compat.interrupts` takes for granted."""

import os
import signal
import sys
import threading
import weakref

import numpy as np
import pytest

from tpurec.compat.interrupts import keeping_ctrl_c, uninterrupted
from tpurec.embeddings.runtime.kernel_cache import cached_njit


def test_all_signals_come_after_the_outermost_block_and_the_handlers_are_back():
    done = []
    before = signal.signal(signal.SIGUSR1, lambda *_: done.append("handler"))
    try:
        with pytest.raises(KeyboardInterrupt), uninterrupted():
            with uninterrupted():
                signal.raise_signal(signal.SIGINT)
                signal.raise_signal(signal.SIGUSR1)
            done.append("block")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert done == ["block", "handler"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_in_a_kernel_that_returns_an_array_is_a_keyboard_interrupt():
    lengths, summed = np.ones(2**24, np.int8), cached_njit()(lambda values: values.cumsum())
    summed(lengths[:1])
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.005, os.kill, (os.getpid(), signal.SIGINT)).start()
        while True:
            summed(lengths)


def test_ctrl_c_in_a_collector_s_callback_is_kept():
    before, done = sys.unraisablehook, []
    with pytest.raises(KeyboardInterrupt), keeping_ctrl_c():
        reference = weakref.ref(set(), lambda _: signal.raise_signal(signal.SIGINT))
        with uninterrupted():
            done.append(reference())
        done.append("after")
    assert done == [None] and sys.unraisablehook is before
