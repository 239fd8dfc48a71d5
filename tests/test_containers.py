"""Hardened containers: nothing can be written, a cache is damaged, or memory is limited."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import torchrec
from twins import bags, loss_of, table

import tpurec
from tpurec import machine
from tpurec.embeddings.runtime.kernel_cache import cached_njit
from tpurec.planners.spec.plans import DoesNotFitError

ROOT = Path(__file__).parents[1]

TRAINING = """
import copy, warnings, torch, torchrec, tpurec
stock = torchrec.EmbeddingBagCollection([torchrec.EmbeddingBagConfig(9, 4, name="f")])
ours = tpurec.shard(copy.deepcopy(stock))
ids = torchrec.KeyedJaggedTensor(["f"], torch.tensor([1, 2]), lengths=torch.tensor([1, 1]))
warnings.simplefilter("error", UserWarning)
optimizer = torch.optim.SGD(ours.parameters())
step = tpurec.compile(ours, optimizer, loss_fn=lambda tables, ids: tables(ids)["f"].sum())
torch.testing.assert_close(step(ids), stock(ids)["f"].sum())
print("trained")
"""

READ_ONLY = """mount --bind "$1" "$1" && mount -o remount,bind,ro "$1" &&
mount -t tmpfs -o ro tmpfs "$HOME" && ! touch "$1/written" 2>/dev/null && exec "$2" -c "$3"
"""


@pytest.mark.slow
def test_a_read_only_install_and_home_cost_a_compile(tmp_path):
    if subprocess.run("unshare -rm true", shell=True).returncode:
        pytest.skip("needs a mount namespace of its own, from `unshare`")
    unset = ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR")
    unset += ("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS",)
    env = {name: value for name, value in os.environ.items() if name not in unset}
    done = subprocess.run(
        ["unshare", "-rm", "sh", "-c", READ_ONLY, "sh", ROOT, sys.executable, TRAINING],
        env=env | {"HOME": str(tmp_path), "JAX_NUM_CPU_DEVICES": "1"},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "trained\n", done.stderr


def doubled(x):
    return 2 * x


def zero_the_middle(content):
    third = len(content) // 3
    return content[:third] + bytes(third) + content[2 * third :]


@pytest.mark.parametrize("files", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("damage", [lambda _: b"", lambda own: own[:100], zero_the_middle])
def test_a_damaged_kernel_is_compiled_once_more(files, damage, tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))

    def is_loaded():
        kernel = cached_njit()(doubled)
        assert kernel(21) == 42
        return bool(kernel.stats.cache_hits)

    assert [is_loaded(), is_loaded()] == [False, True]
    (file,) = tmp_path.rglob(files)
    file.write_bytes(damage(file.read_bytes()))
    assert [is_loaded(), is_loaded()] == [False, True]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("part", ["values", "lengths"])
def test_a_batch_past_the_limit_is_refused_before_it_is_copied(part, compiled):
    """Widened to 64 bits, either part would take 8 TiB."""
    many, none = torch.zeros(1, dtype=torch.int32).expand(2**40), torch.tensor([], dtype=torch.int)
    values, lengths = (many, torch.tensor([2**40])) if part == "values" else (none, many)
    features = torchrec.KeyedJaggedTensor(["f"], values, lengths=lengths)
    tables = tpurec.EmbeddingBagCollection([table()])
    step = tpurec.compile(tables, torch.optim.SGD(tables.parameters()), loss_fn=loss_of)
    with pytest.raises(ValueError, match=f"1,099,511,627,776 {part}, and the limit is 1,073,"):
        (step if compiled else tables)(features)


def test_a_plan_for_larger_devices_is_refused_before_anything_is_allocated():
    tables = tpurec.EmbeddingBagCollection([table("ads", rows=2**25, width=64)])
    tpurec.shard(tables, tpurec.plan(tables, tpurec.Topology("large", 2, 2**40)))
    limits, used = resource.getrlimit(resource.RLIMIT_AS), psutil.Process().memory_info().vms
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**32, limits[1]))
    try:
        with pytest.raises(DoesNotFitError, match=r"need .* on each device.* largest is 'ads'"):
            tables(bags(f=[[1]]))
        with pytest.raises(DoesNotFitError):
            tpurec.plan(tables)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/job", {"pod/job/memory.max": "max", "pod/memory.max": 2**28}),
        ("0::/elsewhere", {"memory.max": 2**28}),  # the container sees its own group as the root
        ("5:cpu:/a\n4:memory:/job", {"memory/job/memory.limit_in_bytes": 2**28}),
    ],
)
def test_a_container_s_limit_is_the_memory(membership, files, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    assert tpurec.plan([table()]).topology.hbm_bytes == 2**28 / 2
