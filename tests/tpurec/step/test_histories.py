"""Drawn models go through drawn histories of steps, edits, interrupts and rollbacks.

An eager twin, made of TorchRec's own modules, goes through the same.
"""

import copy
import functools
import random
import signal

import pytest
import torch
import torchrec
from torch import nn
from twins import assert_close, eager_step, fuse, random_bags, sharded_copy, table

import tpurec

pytestmark = pytest.mark.usefixtures("quick_xla")

LAYERS = [
    lambda: nn.Linear(4, 4),
    lambda: nn.BatchNorm1d(4, eps=0.1),
    lambda: nn.LayerNorm(4, eps=0.1),
    lambda: nn.LeakyReLU(0.3),
]
OPTIMIZERS = [
    functools.partial(torch.optim.SGD, lr=0.05, momentum=0.5, dampening=0.2),
    functools.partial(torch.optim.Adam, lr=0.02, eps=1e-2),
    functools.partial(torch.optim.Adagrad, lr=0.05, eps=1e-2, lr_decay=0.1),
]


class Model(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.tables = torchrec.EmbeddingBagCollection([table(), table("u", features="g")])
        self.small, self.first = nn.Embedding(3, 4), nn.Linear(8, 4)
        self.layers = nn.Sequential(*(draw.choice(LAYERS)() for _ in range(draw.randint(1, 3))))
        self.register_buffer("steps", torch.tensor(0))
        self.settings = {"scale": 1.0}

    def forward(self, features, index):
        self.steps += 1
        x = self.first(self.tables(features).values()) + self.small(index)
        return (self.layers(x) * self.settings["scale"] - 1).square().mean()


def edit_weight(model, _):
    model.first.bias.data.add_(0.1)


def edit_row(model, _):
    with torch.no_grad():
        model.tables.embedding_bags["t"].weight[1] = 0.5


def halve_rate(_, optimizer):
    optimizer.param_groups[0]["lr"] /= 2


def rescale(model, _):
    model.settings["scale"] = 1.5 - model.settings["scale"]


def freeze_or_thaw(model, _):
    model.first.requires_grad_(not model.first.bias.requires_grad)


def reload_optimizer(_, optimizer):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


EDITS = [edit_weight, edit_row, halve_rate, rescale, freeze_or_thaw, reload_optimizer]


class History:
    def __init__(self, draw, folder):
        self.draw, self.folder, self.stock = draw, folder, Model(draw)
        self.ours = sharded_copy(self.stock, draw.choice(["row_wise", "table_wise"]))
        if draw.random() < 0.5:
            fuse(torch.optim.SGD, self.stock.tables, self.ours.tables, lr=0.1)
        make = draw.choice(OPTIMIZERS)
        self.theirs, self.optimizer = make(self.stock.parameters()), make(self.ours.parameters())
        self.step = tpurec.compile(self.ours, self.optimizer)
        self.save()

    def batches(self, count):
        return [(random_bags("fg", 4, longest=2), torch.randint(3, (4,))) for _ in range(count)]

    def results(self, batches):
        if (way := self.draw.choice(["calls", "run", "ahead"])) == "calls":
            return (self.step(*batch) for batch in batches)
        return self.step.run(batches, ahead=way == "ahead")

    def train(self):
        batches = self.batches(3)
        for batch, loss in zip(batches, self.results(batches), strict=True):
            assert_close(loss, eager_step(self.stock, self.theirs, *batch), atol=1e-4)

    def train_eagerly(self):
        (batch,) = self.batches(1)
        eager_step(self.stock, self.theirs, *batch), eager_step(self.ours, self.optimizer, *batch)

    def edit(self):
        edit = self.draw.choice(EDITS)
        edit(self.stock, self.theirs), edit(self.ours, self.optimizer)

    def refuse(self):
        batches = self.batches(3)
        self.draw.choice([batches[1][0].values(), batches[1][1]]).fill_(99)
        with pytest.raises(IndexError):
            list(self.results(batches))
        eager_step(self.stock, self.theirs, *batches[0])

    def interrupt(self):
        """Wherever the signal lands, the count of steps says which state must be whole."""
        self.train()
        batches, before = self.batches(1) * 10_000, int(self.ours.steps)
        list(self.results(batches[:2]))  # so that no time goes to compiling
        handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, self.draw.uniform(0.001, 0.01))
                list(self.results(batches))
        finally:
            signal.signal(signal.SIGALRM, handler)
        for batch in batches[: int(self.ours.steps) - before]:
            eager_step(self.stock, self.theirs, *batch)

    def save(self):
        tpurec.save(self.folder, self.ours, self.optimizer)
        self.saved = copy.deepcopy((self.stock.state_dict(), self.theirs.state_dict()))

    def roll_back(self):
        tpurec.load(self.folder, self.ours, self.optimizer)
        self.stock.load_state_dict(self.saved[0])
        self.theirs.load_state_dict(copy.deepcopy(self.saved[1]))

    def compare(self):
        assert_close(self.ours.state_dict(), self.stock.state_dict(), atol=1e-4)
        states = (optimizer.state_dict()["state"] for optimizer in (self.optimizer, self.theirs))
        ours, theirs = states
        for index, state in theirs.items():
            assert_close({key: ours[index][key] for key in state}, state, atol=1e-4)


EVENTS = ["train", "train_eagerly", "edit", "edit", "refuse", "interrupt", "save", "roll_back"]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))]
)
def test_any_history_leaves_what_eager_pytorch_has(seed, tmp_path):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    with tpurec.use_devices(1 + seed % 2):
        history = History(draw, tmp_path / "saved")
        for event in draw.sample(EVENTS * 2, 2 * len(EVENTS)):
            getattr(history, event)()
            if draw.random() < 0.5:  # which brings the weights home, so not always
                history.compare()
        history.train()
        history.compare()
