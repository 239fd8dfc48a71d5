"""The devices that a plan is made for."""

import math
import os
import re
from dataclasses import dataclass

GIB = 2**30


def host_memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


@dataclass(frozen=True)
class Topology:
    """`hbm_bytes` and `memory_bandwidth` (bytes a second) are those of one device."""

    name: str
    num_devices: int
    hbm_bytes: int
    devices_per_host: int = 4
    memory_bandwidth: float = 45e9

    def __post_init__(self) -> None:
        if min(self.num_devices, self.hbm_bytes, self.devices_per_host, self.memory_bandwidth) <= 0:
            raise ValueError(f"Every figure of a topology must be positive: {self}.")


@dataclass(frozen=True)
class Generation:
    """Google's published figures for one chip."""

    name: str
    device_kinds: tuple[str, ...]
    hbm_gib: int
    memory_bandwidth: float
    torus_dimensions: int
    max_chips: int
    devices_per_chip: int = 1

    @property
    def name_count_per_chip(self) -> int:
        """Slices of the 3D generations are named by TensorCores, the others by chips."""
        return 2 if self.torus_dimensions == 3 else 1

    def topology(self, num_devices: int) -> Topology:
        count = num_devices * self.name_count_per_chip // self.devices_per_chip
        return Topology(
            name=f"{self.name}-{count}",
            num_devices=num_devices,
            hbm_bytes=self.hbm_gib * GIB // self.devices_per_chip,
            devices_per_host=min(num_devices, 4 * self.devices_per_chip),
            memory_bandwidth=self.memory_bandwidth / self.devices_per_chip,
        )

    def slice_shapes(self) -> dict[int, tuple[int, ...]]:
        """The most compact shape for each number of chips that can be rented."""
        shapes: list[tuple[int, ...]]
        if self.torus_dimensions == 2:
            shapes = [(1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16)]
        else:
            sides = range(4, self.max_chips // 16 + 1, 4)
            shapes = [(2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4)]
            shapes += [
                (x, y, z)
                for x in sides[:5]
                for y in sides[:12]
                for z in sides
                if x <= y <= z and x * y * z <= self.max_chips
            ]
        return {math.prod(shape): shape for shape in sorted(shapes, key=sum, reverse=True)}


GENERATIONS = {
    generation.name: generation
    for generation in (
        Generation("v4", ("TPU v4",), 32, 1200e9, 3, 4096),
        Generation("v5e", ("TPU v5 lite", "TPU v5e"), 16, 819e9, 2, 256),
        Generation("v5p", ("TPU v5", "TPU v5p"), 95, 2765e9, 3, 6144),
        Generation("v6e", ("TPU v6 lite", "TPU v6e"), 32, 1638e9, 2, 256),
        Generation("tpu7x", ("TPU7x",), 192, 7380e9, 3, 9216, devices_per_chip=2),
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
