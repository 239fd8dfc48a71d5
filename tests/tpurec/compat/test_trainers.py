"""What `compat.trainers` takes for granted."""

import pytest
import torch

from tpurec.compat import trainers


@pytest.mark.slow
def test_the_wrappers_are_recognised_and_lightnings_knows_its_trainer():
    pl = pytest.importorskip("pytorch_lightning")  # the wheel's test installs no trainer
    from accelerate.optimizer import AcceleratedOptimizer

    module, trainer = pl.LightningModule(), pl.Trainer(accelerator="cpu", logger=False)
    module.trainer = trainer
    trainer.strategy.connect(module)
    trainer.optimizers = [torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])]
    wrapper = module.optimizers()
    assert trainers.lightning_trainer(wrapper) is trainer
    kinds = type(wrapper), AcceleratedOptimizer, torch.optim.SGD
    assert list(map(trainers.is_lightning, kinds)) == [True, False, False]
    assert list(map(trainers.is_accelerated, kinds)) == [False, True, False]


def test_the_caller_is_found_past_the_given_packages():
    assert trainers.calling_package() == __name__.partition(".")[0]
    assert trainers.calling_package(("tpurec", __name__.partition(".")[0])) == "_pytest"
