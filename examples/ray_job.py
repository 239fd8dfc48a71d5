"""A job on Ray that outlives its workers: python examples/ray_job.py OUT [DATA...]"""

import sys

from ray.train import ScalingConfig

import tpurec

settings = tpurec.JobSettings(
    data=tuple(sys.argv[2:]), out=sys.argv[1], max_steps=60, checkpoint_every=10
)
# On a slice: ScalingConfig(use_tpu=True, num_workers=4, topology="4x4", accelerator_type="TPU-V6E")
print(tpurec.train_on_ray(settings, ScalingConfig(num_workers=2)))
