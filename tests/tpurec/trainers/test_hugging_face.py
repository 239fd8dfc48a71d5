"""Hugging Face's Trainer and accelerate, against the stock model in the same loop."""

import accelerate
import clicks
import pytest
import safetensors.torch
import torch
import transformers
from twins import assert_close, assert_same_weights, fuse

import tpurec

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("emulated_tpu"),  # which accelerate takes for the accelerator
    pytest.mark.filterwarnings(f"error:.*{clicks.UNKEPT}", "error:Detected call of `lr_scheduler"),
]


@pytest.fixture(autouse=True)
def without_accelerates_globals():
    def reset():
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()

    reset()
    yield
    reset()


class Keeping(transformers.Trainer):
    def create_optimizer(self, *args):
        return tpurec.keep_fused_state(self.model, super().create_optimizer(*args))


class Compiled(Keeping):
    step = None

    def training_step(self, model, inputs, num_items_in_batch=None):
        batches = self.args.gradient_accumulation_steps
        if self.step is None:
            limit = self.args.max_grad_norm
            self.step = tpurec.compile(
                model, self.optimizer, max_grad_norm=limit, accumulate=batches
            )
        model.train()
        return self.step(**inputs)[0] / batches


def trainer_of(kind, model, folder, samples=clicks.SAMPLES, collate=clicks.collate, **options):
    options = {"max_steps": 7, "save_steps": 3, "max_grad_norm": 0.1} | options
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        per_device_train_batch_size=4,
        learning_rate=0.05,
        adam_epsilon=1e-3,
        weight_decay=0.1,
        **options,
    )
    return kind(model, arguments, data_collator=collate, train_dataset=samples)


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_the_trainer_trains_as_stock_and_resumes_exactly(mode, tmp_path):
    def train(mode, resume=False):
        model = clicks.build(mode, seed=int(resume))
        trainer = trainer_of(Compiled if mode == "compiled" else Keeping, model, tmp_path / mode)
        result = trainer.train(str(tmp_path / mode / "checkpoint-3") if resume else None)
        assert result.global_step == 7
        return model

    clicks.assert_resumes(train, mode)


def test_the_trainer_accumulates_as_stock_or_refuses(tmp_path):
    torch.manual_seed(0)
    stock = clicks.Clicks()
    torch.manual_seed(0)
    ours = tpurec.shard(clicks.Clicks(), embeddings="all")

    class Unfused(Compiled):
        create_optimizer = transformers.Trainer.create_optimizer

    options = {"gradient_accumulation_steps": 2, "max_steps": 3, "save_strategy": "no"}
    expected = trainer_of(transformers.Trainer, stock, tmp_path, **options).train()
    result = trainer_of(Unfused, ours, tmp_path, **options).train()
    assert result.training_loss == pytest.approx(expected.training_loss, rel=1e-4)
    assert_same_weights(ours, stock, atol=1e-5)
    with pytest.raises(ValueError, match="trainer would update, but the compiled step would acc"):
        trainer_of(Unfused, ours, tmp_path, clicks.SAMPLES[:12], **options).train()


def test_the_trainer_warns_if_it_misses_the_fused_state(tmp_path):
    with pytest.warns(UserWarning, match=clicks.UNKEPT):
        trainer_of(transformers.Trainer, clicks.build("eager"), tmp_path, max_steps=1).train()


def test_a_pretrained_model_with_a_tied_table_saves_what_stock_loads(tmp_path):
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=1)
    stock, ours = (transformers.GPT2LMHeadModel(config) for _ in range(2))
    ours.load_state_dict(stock.state_dict())
    ours.lm_head.weight = None
    tpurec.shard(ours).tie_weights()
    samples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(20, (8, 4))]
    for model in (stock, ours):
        trainer_of(transformers.Trainer, model, tmp_path, samples, None, max_steps=2).train()
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "checkpoint-2")
    assert_same_weights(loaded, stock, atol=1e-5)


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_an_accelerate_loop_trains_as_stock_and_resumes_exactly(mode, tmp_path):
    def train(mode, resume=False):
        accelerator, model = accelerate.Accelerator(cpu=True), clicks.build(mode, int(resume))
        optimizer = tpurec.keep_fused_state(model, clicks.adam(model))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        model, optimizer, scheduler, loader = accelerator.prepare(
            model, optimizer, scheduler, clicks.loader()
        )
        step = mode == "compiled" and tpurec.compile(model, optimizer, max_grad_norm=0.1)
        if resume:
            accelerator.load_state(tmp_path / mode)
        for epoch in range(resume, 2):
            for batch in loader:
                if step:
                    step(**batch)
                else:
                    accelerator.backward(model(**batch)[0])
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                    optimizer.step()
                    optimizer.zero_grad()
                scheduler.step()
            if epoch == 0:
                accelerator.save_state(tmp_path / mode)
        return model

    clicks.assert_resumes(train, mode)


def test_a_step_that_would_ignore_accelerates_accumulation_is_refused():
    accelerator, model = (
        accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2),
        clicks.build("compiled"),
    )
    step = tpurec.compile(model, accelerator.prepare(clicks.adam(model)))
    with accelerator.accumulate(model), pytest.raises(ValueError, match="as accumulate="):
        step(**next(iter(clicks.loader())))
    assert_same_weights(model, clicks.build("stock"), atol=0)


def test_accelerates_bfloat16_applies_to_a_compiled_step():
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    stock, ours, batch = clicks.build("stock"), clicks.build("eager"), next(iter(clicks.loader()))
    stock, ours, optimizer = accelerator.prepare(stock, ours, clicks.adam(ours))
    step = tpurec.compile(ours, optimizer)
    assert "bf16" in step.lower(**batch).as_text()
    assert_close(step(**batch)[0], stock(**batch)[0], atol=1e-2)


def test_a_loss_scaler_is_refused():
    model, _ = clicks.build("compiled"), accelerate.Accelerator(cpu=True)
    scaler = torch.amp.GradScaler("cpu")
    wrapper = accelerate.optimizer.AcceleratedOptimizer(clicks.adam(model), scaler=scaler)
    with pytest.raises(NotImplementedError, match="GradScaler"):
        tpurec.compile(model, wrapper)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_safetensors_saves_a_held_state_dict_as_it_is_now(dtype, tmp_path):
    model = tpurec.shard(torch.nn.Embedding(5, 3, dtype=dtype))
    fuse(torch.optim.SGD, model, lr=1.0)
    state = model.state_dict()
    for _ in range(2):
        model(torch.tensor([1])).sum().backward()
        safetensors.torch.save_file(state, tmp_path / "file")
        assert_close(safetensors.torch.load_file(tmp_path / "file"), {"weight": model.weight.data})
    with pytest.raises(TypeError, match="clone"):
        state["weight"].data_ptr()
