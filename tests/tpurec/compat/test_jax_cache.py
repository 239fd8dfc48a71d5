"""What `compat.jax_cache` takes for granted."""

import subprocess
import sys

import pytest

from tpurec.compat.jax_cache import read_entry

COMPILE = """import jax, sys
jax.config.update("jax_enable_compilation_cache", True)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(lambda x: x + 1)(1)"""


def test_a_whole_entry_is_read_and_a_damaged_one_is_refused(tmp_path):
    subprocess.run([sys.executable, "-c", COMPILE, tmp_path], check=True)
    (entry,) = tmp_path.glob("*-cache")
    assert len(read_entry(entry)) > entry.stat().st_size
    entry.write_bytes(entry.read_bytes()[:-20])
    with pytest.raises(Exception, match=r"(?i)compress"):
        read_entry(entry)
