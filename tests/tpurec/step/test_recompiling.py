"""Whatever changed since capture is noticed, and named in the log."""

import dataclasses
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from jax.experimental.compilation_cache import compilation_cache
from torch import nn
from twins import assert_close, assert_same_weights, bags, fuse, loss_of, twins

import tpurec
from tpurec.dense import cache

pytestmark = pytest.mark.usefixtures("quick_xla")

SCALE = 1.0
SETTINGS = {"loss": {"weights": [1.0, 1.0]}}
UNREAD = 0


@dataclasses.dataclass(slots=True)
class Slotted:
    shift: float = 0.0


class Config:
    power = 1

    def __init__(self):
        self.nested = SimpleNamespace(slotted=Slotted(), array=np.ones(2, np.float32))
        self.tensor, self.unread = torch.zeros(2), 0


def scaled(x):
    return x * SCALE * SETTINGS["loss"]["weights"][1]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.config, self.activation = Config(), nn.LeakyReLU()

    def forward(self, x):
        config = self.config
        x = scaled(self.activation(x)) ** config.power + config.nested.slotted.shift
        return x * torch.from_numpy(config.nested.array) + config.tensor


def test_python_values_are_followed_wherever_they_live(monkeypatch, log):
    model, x, module = Model().eval(), torch.tensor([-2.0, 3.0]), sys.modules[__name__]
    config, step = model.config, tpurec.compile(model)
    changes = {
        "SCALE changed from 1.0 to 2.0": lambda: monkeypatch.setattr(module, "SCALE", 2.0),
        "SETTINGS": lambda: monkeypatch.setitem(SETTINGS["loss"], "weights", [1.0, 5.0]),
        "Config.power": lambda: monkeypatch.setattr(Config, "power", 2),
        "attributes model.config has": lambda: setattr(config, "power", 3),
        "model.config.nested.slotted.shift": lambda: setattr(config.nested.slotted, "shift", 1.0),
        "model.config.nested.array": lambda: config.nested.array.fill(4),
        "model.config.tensor": lambda: config.tensor.data.add_(7),
        "model.activation.negative_slope": lambda: setattr(model.activation, "negative_slope", 0.5),
        "model.activation": lambda: setattr(model, "activation", nn.Tanh()),
        "hooks": lambda: model.register_forward_hook(lambda _, __, result: -result),
    }
    step(x)
    for reason, change in changes.items():
        change()
        assert_close(step(x), model(x))
        assert reason in log[-1]
    monkeypatch.setattr(module, "UNREAD", 1)
    config.unread = model.epoch = 1
    step(x)
    assert len(log) == 1 + len(changes)


def test_a_function_that_counts_its_calls_is_captured_at_each():
    calls = 0

    def counting(model, x):
        nonlocal calls
        calls += 1
        return x * calls

    step = tpurec.compile(nn.Identity().eval(), loss_fn=counting)
    assert [int(step(torch.ones(()))) for _ in range(3)] == [1, 2, 3]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 1)
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        self.steps += 1
        y = self.linear(x).sum()
        return y.square() if x.max() > 1 or self.steps == 4 else -y


def test_branches_on_arguments_and_buffers_are_taken_as_in_eager_mode(log):
    stock, ours = Branching(), Branching()
    ours.load_state_dict(stock.state_dict())
    batches = [torch.full((3, 2), value) for value in (0.5, 2.0, 0.1, 0.2, 3.0, 0.3)]
    with torch.no_grad():
        assert_close(list(tpurec.compile(ours).run(batches)), list(map(stock, batches)))
    assert len(log) == 3
    assert "x.max() > 1" in log[1]


def test_the_log_names_shapes_and_modes_and_many_compilations_warn(monkeypatch, log):
    monkeypatch.setattr("tpurec.step.program.programs.WARN_AFTER", 2)
    model = nn.Linear(2, 1)
    step = tpurec.compile(model, torch.optim.SGD(model.parameters()))
    step(torch.ones(1, 2))
    model.eval()
    step(torch.ones(1, 2))
    with pytest.warns(UserWarning, match="more than 2 times"):
        step(torch.ones(3, 2))
    assert "trained" in log[1]
    assert "(1, 2)" in log[2] and "(3, 2)" in log[2]


@pytest.fixture
def cache_events(monkeypatch, tmp_path):
    """Undoes the suite's own setting, so that the cache is as a user finds it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS")
    monkeypatch.setattr(cache, "_MIN_COMPILE_SECONDS", 0.0)
    before = {name: value for name, value in jax.config.values.items() if "_cache" in name}
    jax.config.update("jax_compilation_cache_dir", None)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 1.0)  # JAX's default
    cache.use_persistent_cache.cache_clear()
    events = []

    def listen(event, **_):
        events.append(event.rpartition("/")[2])

    jax.monitoring.register_event_listener(listen)
    yield events
    jax.monitoring.unregister_event_listener(listen)
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def test_the_cache_is_on_by_default_and_never_serves_another_kernel(cache_events, tmp_path):
    """The two optimizers' programs differ in nothing but the kernel that they call back."""
    for kind, event in ((torch.optim.Adagrad, "cache_misses"), (torch.optim.RMSprop, "cache_hits")):
        stock, ours = twins()
        fuse(kind, stock, ours, lr=0.1, eps=1e-4)
        features = bags(f=[[1, 2], [2]])
        tpurec.compile(ours, loss_fn=loss_of)(features)
        assert cache_events[-1] == event
        loss_of(stock, features).backward()
        assert_same_weights(ours, stock)
    assert len(list((tmp_path / "tpurec" / "xla").glob("*step*cache"))) == 1


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_damaged_program_in_the_cache_is_compiled_once_more(cache_events, tmp_path):
    model, x = nn.Linear(2, 1).eval(), torch.randn(4, 2)

    def start():
        jax.clear_caches()
        jax.config.update("jax_compilation_cache_dir", None)
        cache.use_persistent_cache.cache_clear()
        assert_close(tpurec.compile(model)(x), model(x))
        return cache_events[-1]

    assert start() == "cache_misses"
    for entry in (tmp_path / "tpurec" / "xla").glob("*-cache"):
        entry.write_bytes(entry.read_bytes()[:100])
    assert [start(), start()] == ["cache_misses", "cache_hits"]
