"""Lightning's trainer, against the stock model in the same trainer."""

import clicks
import pytest
import pytorch_lightning as pl
import torch
from twins import assert_same_weights

import tpurec

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("quick_xla"),
    pytest.mark.filterwarnings(f"error:.*{clicks.UNKEPT}", "error:Detected call of `lr_scheduler"),
]


class Module(pl.LightningModule):
    def __init__(self, mode, seed=0, keeps=True, accumulate=1):
        super().__init__()
        self.model, self.keeps, self.accumulate = clicks.build(mode, seed), keeps, accumulate
        self.automatic_optimization = mode != "compiled"

    def configure_optimizers(self):
        optimizer = clicks.adam(self.model)
        if self.keeps:
            tpurec.keep_fused_state(self, optimizer)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_train_start(self):
        if not self.automatic_optimization:
            options = {"max_grad_norm": 0.1, "accumulate": self.accumulate}
            self.step = tpurec.compile(self.model, self.optimizers(), **options)

    def training_step(self, batch, number):
        if self.automatic_optimization:
            return self.model(**batch)[0]
        self.log("loss", self.step(**batch)[0], batch_size=4)
        if (number + 1) % self.accumulate == 0:
            self.lr_schedulers().step()

    def validation_step(self, batch, _):
        self.log("validation loss", self.model(**batch)[0], batch_size=4)


def fit(module, folder, steps=7, checkpoint=None, callbacks=()):
    trainer = pl.Trainer(
        accelerator="cpu",
        max_steps=steps,
        gradient_clip_val=0.1 if module.automatic_optimization else None,
        callbacks=[
            pl.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=4),
            *callbacks,
        ],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(
        module, clicks.loader(), clicks.loader(), ckpt_path=checkpoint and folder / checkpoint
    )
    assert trainer.global_step == steps
    return trainer


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_it_trains_as_stock_and_resumes_exactly(mode, tmp_path, large_tables):
    def train(mode, resume=False):
        module = Module(mode, seed=int(resume))
        fit(module, tmp_path / mode, checkpoint="step=4.ckpt" if resume else None)
        return module.model

    clicks.assert_resumes(train, mode)


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_forgetting_the_fused_state_warns_at_either_end(mode, tmp_path):
    with pytest.warns(UserWarning, match=clicks.UNKEPT):
        fit(Module(mode, keeps=False), tmp_path, steps=4)
    with pytest.warns(UserWarning, match=clicks.UNKEPT):
        fit(Module(mode, keeps=False), tmp_path, steps=5, checkpoint="step=4.ckpt")
    with pytest.warns(UserWarning, match="saved without tpurec.keep_fused_state"):
        fit(Module(mode), tmp_path, steps=5, checkpoint="step=4.ckpt")


def test_its_weight_averaging_gives_stocks_weights(tmp_path):
    stock, ours = Module("stock"), Module("eager")
    for number, module in enumerate((stock, ours)):
        fit(module, tmp_path / str(number), callbacks=[pl.callbacks.EMAWeightAveraging(decay=0.5)])
    assert_same_weights(ours, stock, atol=1e-5)


def test_an_accumulated_step_counts_once(tmp_path):
    trainer = fit(Module("compiled", accumulate=2), tmp_path, steps=3)
    assert trainer.fit_loop.total_batch_idx + 1 == 6


def test_tpurec_saves_and_loads_through_the_wrapper(tmp_path):
    module, fresh = Module("eager"), clicks.build("eager", seed=1)
    fit(module, tmp_path, steps=2)
    tpurec.save(tmp_path / "own", module.model, module.optimizers())
    tpurec.load(tmp_path / "own", fresh, optimizer := clicks.adam(fresh))
    expected = module.optimizers().state_dict()["state"]
    torch.testing.assert_close(optimizer.state_dict()["state"], expected)


def test_a_hook_that_needs_gradients_is_refused(tmp_path):
    class Logging(Module):
        def on_before_optimizer_step(self, optimizer):
            self.log_dict(pl.utilities.grad_norm(self, 2))

    with pytest.raises(NotImplementedError, match=r"Logging\.on_before_optimizer_step"):
        fit(Logging("compiled"), tmp_path)
