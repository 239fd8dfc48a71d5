"""Who gets torch's one slot for a device. It is taken for good, so each case is a process."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

PROJECT = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]

WITHOUT_A_TPU = """
import os, torch, tpurec
assert not hasattr(torch, "tpu")
torch.ones(1, requires_grad=True).sum().backward()
tpurec.use_devices
assert not torch.tpu.is_available() and not torch.accelerator.is_available()
try:
    torch.ones(1).to("tpu")
except RuntimeError as error:
    print(error)
os.environ["TPUREC_EMULATE"] = "1"
x = torch.ones(1, device="tpu", requires_grad=True)
(3 * x).backward()
print(x.grad)
"""

# What TorchTPU's loader does on a TPU host, as far as tpurec can see it.
TORCH_TPU = """
import types, torch
module = types.SimpleNamespace(
    is_available=lambda: False, is_initialized=lambda: module.started, started=False
)
torch.utils.rename_privateuse1_backend("tpu")
torch._register_device_module("tpu", module)
"""

BESIDE_TORCH_TPU = """
import jax, torch, tpurec
os.environ["TPUREC_EMULATE"] = "1"
tpurec.compile
assert not hasattr(torch, "tpu")
import torch_tpu
model, x = torch.nn.Linear(2, 1), torch.ones(1, 2)
assert torch.allclose(tpurec.compile(model.eval())(x), model(x))
assert torch.tpu is torch_tpu.module
torch.tpu.started = True
jax.config.update("jax_platforms", "")
try:
    tpurec.compile(model)(x)
except RuntimeError as error:
    print(error)
"""


# Importing takes longer than either case, so they share it.
FORKED = f"""
import os, sys, torch, torchrec, jax, tpurec.step.compiled
if os.fork() == 0:
    sys.path.append("site")
    exec({BESIDE_TORCH_TPU!r})
else:
    os.wait()
    exec({WITHOUT_A_TPU!r})
"""


def output_of(program, cwd=None, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "TPUREC_EMULATE"} | variables
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, cwd=cwd, env=environment
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result.stdout


@pytest.mark.slow
def test_beside_torchtpu_and_without_a_tpu(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "torch_tpu.py").write_text(TORCH_TPU)
    beside_torchtpu, without_a_tpu, emulated = output_of(FORKED, tmp_path).splitlines()
    assert "TorchTPU has started" in beside_torchtpu
    assert "TPUREC_EMULATE=1" in without_a_tpu
    assert emulated == "tensor([3.], device='tpu:0')"


def test_the_entry_point_names_the_device_and_loads_no_jax():
    entry_point = PROJECT["entry-points"]["torch.backends"]["tpurec_device"]
    program = (
        f"import pkgutil, sys, torch; pkgutil.resolve_name({entry_point!r})();"
        "print(torch.device('tpu'), 'jax' in sys.modules)"
    )
    assert output_of(program, TPUREC_EMULATE="1").split() == ["tpu", "False"]


PINNING = """
import sys, torch
from torch.utils.data import DataLoader
rows = torch.arange(6.0).view(3, 2)
assert torch.accelerator.is_available() and torch.equal(rows.pin_memory(), rows)
for workers in (0, 1):
    batches = list(DataLoader(rows, batch_size=2, num_workers=workers, pin_memory=True))
    assert torch.equal(torch.cat(batches), rows)
print("jax" in sys.modules, torch.randperm(7, device="tpu").sum().item())
"""


@pytest.mark.slow
def test_a_cpu_model_s_batches_are_pinned_without_starting_jax():
    assert output_of(PINNING, TPUREC_EMULATE="1").split() == ["False", "21"]


def test_every_factory_starts_the_device(emulated_tpu):
    torch.tpu.start()
    from tpurec.device.kernels import _registered

    key, aten = torch._C.DispatchKey.BackendSelect, torch.ops.aten
    factories = {op for op in _registered if op.has_kernel_for_dispatch_key(key)}
    through_empty = {aten._to_copy.default, aten.empty_permuted.default}
    assert factories - through_empty == set(torch.tpu.FACTORIES)
