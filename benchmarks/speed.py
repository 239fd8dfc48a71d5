"""Times forward, backward and update in eager mode, taking turns with TorchRec's fastest paths."""

import statistics
import time

import workload

CONTENDERS = {
    "tpurec": workload.tpurec_step,
    "FusedEmbeddingBagCollection": workload.fbgemm_step,
    "nn.EmbeddingBag(sparse=True)": workload.sparse_bag_step,
}
WARM_UP_STEPS = 3


def main() -> None:
    size = workload.argument_parser(__doc__).parse_args()
    gradient = workload.make_gradient(size)
    for optimizer in workload.OPTIMIZERS:
        steps = {name: build(size, optimizer) for name, build in CONTENDERS.items()}
        seconds = {name: [] for name in steps}
        for seed in range(WARM_UP_STEPS + size.steps):
            for name, step in steps.items():
                features = workload.make_batch(size, seed)  # its own, with nothing cached on it
                started = time.perf_counter()
                step(features, gradient)
                seconds[name].append(time.perf_counter() - started)
        medians = {
            name: statistics.median(times[WARM_UP_STEPS:]) for name, times in seconds.items()
        }
        print(f"{optimizer}, median of {size.steps} steps")
        for name, median in medians.items():
            print(f"  {name:<30}{median * 1e3:8.1f} ms")
        ours = medians.pop("tpurec")
        print(f"  tpurec is {min(medians.values()) / ours:.1f}x the faster peer")


if __name__ == "__main__":
    main()
