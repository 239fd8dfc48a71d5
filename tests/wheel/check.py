"""Uses an installed wheel from an empty folder. It takes the versions of Python and JAX."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import tpurec.embeddings
import tpurec.planners

ENVIRONMENT = Path(sys.prefix).resolve()
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # it would write to the home folder


def run(*arguments):
    command = [ENVIRONMENT / "bin" / "tpurec", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


python, jax = sys.argv[1:]
assert sys.version.startswith(f"{python}."), sys.version
assert version("jax") == version("jaxlib") == jax

# In a checkout these two are links, which a build could leave out or leave dangling.
for package in (tpurec.embeddings, tpurec.planners):
    assert Path(package.__file__).resolve().is_relative_to(ENVIRONMENT), package

table = {"name": "wheel_ads", "num_embeddings": 10**6, "embedding_dim": 64}
Path("tables.json").write_text(json.dumps({"tables": [table]}))
run("plan", "tables.json", "--topology", "v5p-8", "--html", "plan.html")
assert "wheel_ads" in Path("plan.html").read_text()

result = json.loads(run("train", "--devices", "2", "--batch-size", "512", "--out", "run", "--json"))
assert result["auc"] > 0.75, result
run("export", "run", "-o", "model")
assert list(Path("model").glob("*.safetensors"))

print(f"The wheel trains to an AUC of {result['auc']:.3f} on Python {python} and JAX {jax}.")
