"""examples/kserve.yaml, against the command and against KServe's schema. No cluster is involved."""

import os
from pathlib import Path

import jsonschema
import pytest
import typer.main
import yaml

from tpurec.cli.main import app

MANIFEST = Path(__file__).parents[3] / "examples" / "kserve.yaml"


@pytest.fixture
def manifest():
    return yaml.safe_load(MANIFEST.read_text())


def container_of(manifest):
    [container] = manifest["spec"]["predictor"]["containers"]
    return container


def test_the_command_takes_the_arguments_and_listens_where_it_is_probed(manifest):
    container = container_of(manifest)
    assert container["command"] == ["tpurec", "serve"]
    command = typer.main.get_command(app).commands["serve"]
    flags = command.make_context("serve", container["args"]).params
    assert (flags["name"], flags["host"]) == (manifest["metadata"]["name"], "0.0.0.0")
    ports = [port["containerPort"] for port in container["ports"]]
    assert ports == [flags["port"], flags["grpc_port"]]
    for probe, route in {"startup": "ready", "readiness": "ready", "liveness": "live"}.items():
        expected = {"path": f"/v2/health/{route}", "port": flags["port"]}
        assert container[f"{probe}Probe"]["httpGet"] == expected


def close(schema):
    """Refuses unknown fields, as Kubernetes's strict validation does."""
    if "properties" in schema and not schema.get("x-kubernetes-preserve-unknown-fields"):
        schema.setdefault("additionalProperties", False)
    inner = [schema.get("items"), schema.get("additionalProperties")]
    for part in [*inner, *schema.get("properties", {}).values()]:
        if isinstance(part, dict):
            close(part)


def test_the_schema_takes_the_manifest_but_no_misspelling(manifest):
    if not (path := os.environ.get("TPUREC_KSERVE_CRD")):
        pytest.skip(
            "needs TPUREC_KSERVE_CRD, the path of KServe's "
            "config/crd/full/serving.kserve.io_inferenceservices.yaml"
        )
    crd = yaml.load(Path(path).read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))["spec"]
    served = {f"{crd['group']}/{own['name']}": own for own in crd["versions"] if own["served"]}
    assert manifest["kind"] == crd["names"]["kind"]
    schema = served[manifest["apiVersion"]]["schema"]["openAPIV3Schema"]
    close(schema)
    validate = jsonschema.Draft4Validator(schema).validate
    validate(manifest)
    probe = container_of(manifest)["livenessProbe"]
    probe["httpget"] = probe.pop("httpGet")
    with pytest.raises(jsonschema.ValidationError, match="'httpget' was unexpected"):
        validate(manifest)
