"""Run under torchrun. The example must train as a plain `nn.Embedding` does, and resume exactly."""

import runpy
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch

folder = Path(sys.argv[1])
train = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "torchtitan_tables.py"))[
    "train"
]
warnings.filterwarnings("error", ".*without their optimizer state")


def weights(name, steps):
    with mock.patch("time.sleep"):  # TorchTitan waits for other ranks at the end
        return train(str(folder / name), steps).state_dict()


whole = weights("whole", 20)
halfway = weights("parts", 10)
assert not torch.equal(halfway["items.weight"], whole["items.weight"])
with mock.patch(
    "torch.nn.functional.cross_entropy", wraps=torch.nn.functional.cross_entropy
) as loss:
    torch.testing.assert_close(weights("parts", 20), whole, rtol=0, atol=0)
assert loss.call_count == 10

with mock.patch.multiple(
    "tpurec",
    shard=lambda model: model.to_empty(device="cpu"),
    fused_optimizer=mock.DEFAULT,
    keep_fused_state=lambda *_: {},
):
    stock = weights("stock", 20)
assert type(stock["items.weight"]) is torch.Tensor
torch.testing.assert_close(whole, stock, rtol=1e-3, atol=1e-4)
print("passed")
