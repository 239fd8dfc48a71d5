"""A model with managed collision, a stream of raw ids, and TorchRec as the oracle for both."""

import torch
import torchrec
from torchrec.modules import mc_embedding_modules, mc_modules
from twins import assert_close, table

ROWS = 12
FEATURES = ("a", "b", "c")


def ramp(weight):
    """An `init_fn` that gives every row the same values, so that the oracle can repeat it."""
    with torch.no_grad():
        weight.copy_(torch.linspace(-0.3, 0.5, weight.shape[1]))


def configs(pooled=True, init_fn=ramp):
    kind = torchrec.EmbeddingBagConfig if pooled else torchrec.EmbeddingConfig
    return [
        table("t", ROWS, 4, ["a", "b"], kind, init_fn=init_fn),
        table("u", ROWS, 4, ["c"], kind, init_fn=init_fn),
    ]


def collisions(tables, policy=mc_modules.DistanceLFU_EvictionPolicy, device="cpu", **options):
    """The first table evicts at every third batch, and the second at every other."""
    modules = {
        config.name: mc_modules.MCHManagedCollisionModule(
            config.num_embeddings, torch.device(device), policy(), interval, **options
        )
        for config, interval in zip(tables, (3, 2), strict=False)
    }
    return mc_modules.ManagedCollisionCollection(modules, tables)


def managed(pooled=True, weighted=False, library=torchrec, device="cpu", init_fn=ramp, **options):
    tables = configs(pooled, init_fn)
    if pooled:
        wrapper = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection
        inner = library.EmbeddingBagCollection(tables, weighted, torch.device(device))
    else:
        wrapper = mc_embedding_modules.ManagedCollisionEmbeddingCollection
        inner = library.EmbeddingCollection(tables, torch.device(device))
    return wrapper(inner, collisions(tables, device=device, **options), True)


class Model(torch.nn.Module):
    """Returns a loss, the looked-up values and their rows."""

    def __init__(self, **options):
        super().__init__()
        self.sparse = managed(**options)

    def forward(self, features):
        found, remapped = self.sparse(features)
        values = torch.cat(
            [f.values() for f in found.values()] if type(found) is dict else [found.values()]
        )
        return (values - 1).square().sum() / 10, values.detach(), remapped.values()


def mappings_of(model):
    return model.sparse._managed_collision_collection


def weights_of(model):
    return dict(zip("tu", model.sparse._embedding_module.parameters(), strict=True))


def reset_as_sharded_torchrec(stock, *optimizers):
    """Unsharded TorchRec reports evicted rows and leaves them. Returns the rows reset here."""
    evicted = []

    def reset(module, args, result):
        for name, rows in module.evict().items():
            if rows is not None:
                weight = weights_of(stock)[name]
                evicted.extend(rows.tolist())
                weight.data[rows] = torch.linspace(-0.3, 0.5, 4)
                for optimizer in (*optimizers, *getattr(weight, "_in_backward_optimizers", ())):
                    initial = optimizer.defaults.get("initial_accumulator_value", 0)
                    for state in optimizer.state[weight].values():
                        if state.dim():
                            state[rows] = initial

    mappings_of(stock).register_forward_hook(reset)
    return evicted


def stream(count, size=6, weighted=False, seed=0):
    """The ids drift through twenty times a table's rows, and differ only beyond bit 32."""
    generator = torch.Generator().manual_seed(seed)
    batches = []
    for number in range(count):
        lengths = torch.stack([torch.randperm(size, generator=generator) % 4 for _ in FEATURES])
        total = int(lengths.sum())
        ids = (
            torch.randint(3 * ROWS // 2, (total,), generator=generator)
            + number * 20 * ROWS // count
        )
        weights = torch.rand(total, generator=generator) + 0.5 if weighted else None
        raw = ((ids - 40) << 50) + 7
        batches.append(torchrec.KeyedJaggedTensor(list(FEATURES), raw, weights, lengths.ravel()))
    return batches


def assert_same_results(ours, theirs):
    assert_close(ours[:2], theirs[:2], atol=1e-5)
    assert ours[2].tolist() == theirs[2].tolist()


def assert_same_state(ours, stock):
    state, expected = ours.state_dict(), stock.state_dict()
    assert list(state) == list(expected)
    for key, tensor in expected.items():
        if tensor.is_floating_point():
            assert_close(state[key], tensor, atol=1e-5)
        else:
            assert state[key].tolist() == tensor.tolist(), key
