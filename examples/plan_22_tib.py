"""Plans 22 TiB of tables for 1,024 chips, on a laptop. Nothing is allocated."""

from torchrec import EmbeddingBagConfig
from torchrec.distributed.planner import ParameterConstraints

import tpurec

KINDS = {  # how many tables, their rows and width, and the ids of a bag
    "user": (8, 2_000_000_000, 256, 1),
    "history": (40, 250_000_000, 128, 50),
    "cross": (400, 25_000_000, 64, 2),
    "context": (1500, 10_000, 32, 1),
}

configs, constraints = [], {}
for kind, (count, rows, width, ids) in KINDS.items():
    for name in (f"{kind}_{number}" for number in range(count)):
        configs.append(EmbeddingBagConfig(rows, width, name))
        constraints[name] = ParameterConstraints(pooling_factors=[ids])

plan = tpurec.plan(configs, "v5p-2048", constraints, batch_size=65_536, optimizer="rowwise_adagrad")
plan.save("plan.json")  # for tpurec.shard(model, tpurec.Plan.load("plan.json"))

weights = sum(4 * config.num_embeddings * config.embedding_dim for config in configs)
print(f"{len(configs):,} tables of {weights / 2**40:.1f} TiB")
print(f"HBM of the fullest chip: {plan.hbm_bytes / 2**30:.1f} GiB")
print(f"estimated step of the tables: {plan.step_ms:.0f} ms")
