"""The devices that a plan is made for."""

import functools
import math
import re
from dataclasses import dataclass

GIB = 2**30

HEADROOM = 0.1
"""Of a TPU's memory: up to 4% that its runtime keeps, and the error of our estimate."""

HOST_SHARE = 0.75
"""Of a host's RAM that tables may take. The rest is for the input pipeline."""


@dataclass(frozen=True)
class Topology:
    """The devices that a plan is for. Sizes and bandwidths (bytes a second) are those of one.

    `exchange_bandwidth` is what each sends in an all-to-all. `host_bytes` is its share of the
    host's RAM for tables; 0 means that the host has none apart from the devices' own. A plan
    leaves `headroom_bytes` free. `generation` names the kind of device, such as "v5p" or "cpu";
    "tpu" is a TPU of a generation that is not listed here. `flops` is a device's peak, and
    `host_cores` are those of one host; for either, 0 means the figure of the generation.

    Example:
        >>> import torchrec, tpurec
        >>> eight = tpurec.Topology("eight of 16 GiB", 8, 16 * 2**30)
        >>> tpurec.plan([torchrec.EmbeddingBagConfig(1000, 8, "ads")], eight).topology.num_devices
        8
    """

    name: str
    num_devices: int
    hbm_bytes: int
    devices_per_host: int = 4
    memory_bandwidth: float = 45e9
    sparsecores: int = 0
    exchange_bandwidth: float = 5e9
    host_bytes: int = 0
    headroom_bytes: int = 0
    generation: str = ""
    flops: float = 0
    host_cores: int = 0

    def __post_init__(self) -> None:
        positive = (self.num_devices, self.hbm_bytes, self.devices_per_host)
        if not all(x > 0 for x in (*positive, self.memory_bandwidth, self.exchange_bandwidth)):
            raise ValueError(f"Every figure of a topology must be positive: {self}.")
        sizes = self.host_bytes, self.headroom_bytes, self.flops, self.host_cores
        if min(sizes) < 0 or self.sparsecores not in (0, 1, 2, 4, 8):
            raise ValueError(
                f"A device has 0, 1, 2, 4 or 8 SparseCores, and no negative size: {self}."
            )

    @property
    def is_tpu(self) -> bool:
        return self.generation in (*GENERATIONS, "tpu") or self.sparsecores > 0

    @property
    def usable_bytes(self) -> int:
        return self.hbm_bytes - self.headroom_bytes

    @property
    def shares_host_cores(self) -> bool:
        return self.generation == "cpu"

    @property
    def peak_flops(self) -> float:
        """A device of no listed generation is taken for a CPU core, or else for a small GPU."""
        if chip := GENERATIONS.get(self.generation):
            return self.flops or chip.flops / chip.devices_per_chip
        return self.flops or (100e9 if self.shares_host_cores else 20e12)

    @property
    def cores_of_host(self) -> int:
        chip = GENERATIONS.get(self.generation)
        return self.host_cores or (chip.host_cores if chip else self.devices_per_host)


@dataclass(frozen=True)
class Generation:
    """Google's published figures for one chip. The price is a US on-demand list price."""

    name: str
    device_kinds: tuple[str, ...]
    hbm_gib: int
    memory_bandwidth: float
    torus_dimensions: int
    max_chips: int
    devices_per_chip: int = 1
    sparsecores: int = 0  # of a device, and only those that JAX can use
    link_bandwidth: float = 45e9  # of one link, one way
    host_bytes: float = 0  # of a VM with four chips
    dollars_per_hour: float = 0
    flops: float = 0  # in bfloat16
    host_cores: int = 0  # half the vCPUs of that VM

    @property
    def name_count_per_chip(self) -> int:
        """Slices of the 3D generations are named by TensorCores, the others by chips."""
        return 2 if self.torus_dimensions == 3 else 1

    def topology(self, num_devices: int) -> Topology:
        count = num_devices * self.name_count_per_chip // self.devices_per_chip
        hbm_bytes = self.hbm_gib * GIB // self.devices_per_chip
        devices_per_vm = 4 * self.devices_per_chip
        chips = -(-num_devices // self.devices_per_chip)
        return Topology(
            name=f"{self.name}-{count}",
            num_devices=num_devices,
            hbm_bytes=hbm_bytes,
            devices_per_host=min(num_devices, devices_per_vm),
            memory_bandwidth=self.memory_bandwidth / self.devices_per_chip,
            sparsecores=self.sparsecores,
            exchange_bandwidth=self._all_to_all_bandwidth(chips) / self.devices_per_chip,
            host_bytes=int(HOST_SHARE * self.host_bytes) // devices_per_vm,
            headroom_bytes=int(HEADROOM * hbm_bytes),
            generation=self.name,
        )

    def _all_to_all_bandwidth(self, chips: int) -> float:
        """Of one chip. Half of what each half of the slice sends crosses the longest axis."""
        shapes = self.slice_shapes()
        shape = shapes[min((size for size in shapes if size >= chips), default=max(shapes))]
        whole_cubes = len(shape) == 3 and not any(side % 4 for side in shape)
        wraps = whole_cubes or (len(shape) == 2 and max(shape) == 16)
        return self.link_bandwidth * (8 if wraps else 4) / max(2, *shape)

    @functools.cache  # noqa: B019  # there are five generations, and they live for ever
    def slice_shapes(self) -> dict[int, tuple[int, ...]]:
        """The most compact shape for each number of chips that can be rented."""
        shapes: list[tuple[int, ...]]
        if self.torus_dimensions == 2:
            shapes = [(1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16)]
        else:
            sides = range(4, self.max_chips // 16 + 1, 4)
            shapes = [(1, 1, 1)] if self.devices_per_chip > 1 else []
            shapes += [(2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4)]
            shapes += [
                (x, y, z)
                for x in sides[:5]
                for y in sides[:12]
                for z in sides
                if x <= y <= z and x * y * z <= self.max_chips
            ]
        return {math.prod(shape): shape for shape in sorted(shapes, key=sum, reverse=True)}


_V5E, _V6E = ("TPU v5 lite", "TPU v5e"), ("TPU v6 lite", "TPU v6e")
_V5P = ("TPU v5", "TPU v5p")

GENERATIONS = {
    generation.name: generation
    for generation in (
        Generation("v4", ("TPU v4",), 32, 1200e9, 3, 4096, 1, 0, 45e9, 400e9, 3.22, 275e12, 120),
        Generation("v5e", _V5E, 16, 819e9, 2, 256, 1, 0, 45e9, 192e9, 1.2, 197e12, 56),
        Generation("v5p", _V5P, 95, 2765e9, 3, 6144, 1, 4, 90e9, 448e9, 4.2, 459e12, 104),
        Generation("v6e", _V6E, 32, 1638e9, 2, 256, 1, 2, 90e9, 720e9, 2.7, 918e12, 90),
        Generation("tpu7x", ("TPU7x",), 192, 7380e9, 3, 9216, 2, 2, 100e9, 960e9, 12, 2307e12, 112),
    )
}


def parse_slice(name: str) -> tuple[Generation, tuple[int, ...]]:
    """The generation and the shape, in chips, of a slice such as `v5p-32`."""
    match = re.fullmatch(r"(\w+)-(\d+)", name.lower().replace("v5litepod", "v5e"))
    if match is None or match[1] not in GENERATIONS:
        raise ValueError(
            f"Unknown topology {name!r}. Write a generation ({', '.join(GENERATIONS)}) and a "
            "size, such as 'v5p-32'."
        )
    generation, count = GENERATIONS[match[1]], int(match[2])
    shapes = {
        chips * generation.name_count_per_chip: shape
        for chips, shape in generation.slice_shapes().items()
    }
    if count not in shapes:
        nearest = sorted(sorted(shapes, key=lambda size: abs(size - count))[:2])
        names = " and ".join(f"{generation.name}-{size}" for size in nearest)
        raise ValueError(f"There is no slice {name!r}; the nearest are {names}.")
    return generation, shapes[count]


def slice_topology(name: str) -> Topology:
    generation, shape = parse_slice(name)
    return generation.topology(math.prod(shape) * generation.devices_per_chip)
