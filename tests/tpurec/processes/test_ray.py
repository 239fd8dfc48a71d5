"""Run as a program, this file starts Ray, runs the example on it, and kills a worker.

Then it runs a job that has no end and no checkpoints, and gives notice of a preemption.
"""

import ast
import os
import runpy
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "examples" / "ray_job.py"


@pytest.mark.slow
def test_a_job_restarts_from_its_checkpoint_and_saves_on_preemption(tmp_path, quick_xla):
    pytest.importorskip("ray")
    from cluster import run_isolated

    from tpurec.training.job import JobSettings, run_job
    from tpurec.training.runs import open_run

    data = tmp_path / "clicks.csv"
    rows = (f"{int(n * n % 7 < 3)},{n % 11},u{n % 7}" for n in range(10_000))
    data.write_text("\n".join(["label,price,user", *rows]))
    env = {
        "HOME": str(tmp_path),
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "JAX_NUM_CPU_DEVICES": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which keeps it on 127.0.0.1
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
        "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "0.2",
        "RAY_worker_niceness": "0",  # or the other tests would starve its workers
    }
    printed = run_isolated(__file__, tmp_path / "run", data, env=env)
    assert "killed a worker before the end" in printed
    result = ast.literal_eval(next(x for x in printed.splitlines() if x.startswith("{'train_")))
    unbroken = run_job(JobSettings(data=(str(data),), max_steps=60, devices=2))
    assert result["steps"] == 60
    assert result["logloss"] == pytest.approx(unbroken["logloss"], rel=1e-4)
    assert "saved on preemption, and went on" in printed
    assert open_run(tmp_path / "preempted").step > 0


def kill_a_worker_after_a_checkpoint(out):
    import psutil

    while not list(out.glob("checkpoints/step-*0")):
        time.sleep(0.002)
    workers = [
        p for p in psutil.process_iter(["name"]) if p.info["name"].startswith("ray::RayTrain")
    ]
    workers[-1].kill()
    when = "after" if (out / "result.json").exists() else "before"
    print(f"killed a worker {when} the end", flush=True)


def preempt_a_job(out, data):
    from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION
    from ray.train import ScalingConfig

    import tpurec

    def logged():
        return sum(file.stat().st_size for file in out.glob("tensorboard/*"))

    def wait_until(condition):
        while not condition():
            assert job.is_alive()
            time.sleep(0.05)

    settings = tpurec.JobSettings(data=(data,), out=str(out), epochs=10**5)
    arguments = settings, ScalingConfig(num_workers=2)
    job = threading.Thread(target=tpurec.train_on_ray, args=arguments, daemon=True)
    job.start()
    wait_until(lambda: logged() > 1000)
    assert not list(out.glob("checkpoints/*"))
    node, deadline_ms = ray.get_runtime_context().get_node_id(), int(time.time() + 300) * 1000
    gcs = ray._private.worker.global_worker.gcs_client
    assert gcs.drain_node(node, DRAIN_NODE_REASON_PREEMPTION, "test", deadline_ms)[0]
    wait_until(lambda: list(out.glob("checkpoints/step-*")))
    before = logged()
    wait_until(lambda: logged() > before + 1000)
    print("saved on preemption, and went on", flush=True)


if __name__ == "__main__":
    import ray

    with tempfile.TemporaryDirectory() as scratch:
        ray.init(num_cpus=3, include_dashboard=False, object_store_memory=2**27, _temp_dir=scratch)
        out = Path(sys.argv[1])
        threading.Thread(target=kill_a_worker_after_a_checkpoint, args=(out,), daemon=True).start()
        runpy.run_path(str(EXAMPLE))
        preempt_a_job(out.with_name("preempted"), sys.argv[2])
        os._exit(0)  # which ends the namespace's other processes too
