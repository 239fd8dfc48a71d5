"""examples/llm-d, against itself and against the published schemas. No pod is ever started.

For the schemas, put helm, kubectl, kube-apiserver, etcd and openssl on PATH, and set
TPUREC_LLM_D_SOURCES to a folder with these checkouts:

    llm-d/llm-d-router                               v0.10.0
    kubernetes-sigs/gateway-api-inference-extension  v1.5.0
    kubernetes-sigs/gateway-api                      v1.5.1
    GoogleCloudPlatform/gke-gateway-api              v1.4.0
"""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

FOLDER = Path(__file__).parents[3] / "examples" / "llm-d"
VALUES = FOLDER / "router.values.yaml"
CRDS = [
    "gateway-api-inference-extension/config/crd/bases/inference.networking.k8s.io_inferencepools.yaml",
    "gateway-api/config/crd/standard/gateway.networking.k8s.io_gateways.yaml",
    "gateway-api/config/crd/standard/gateway.networking.k8s.io_httproutes.yaml",
    "gke-gateway-api/config/crd/networking.gke.io_gcpbackendpolicies.yaml",
    "gke-gateway-api/config/crd/networking.gke.io_healthcheckpolicies.yaml",
]


def by_kind(text):
    return {own["kind"]: own for own in yaml.safe_load_all(text) if own}


def run(*command, text=None):
    return subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)


def output(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def manifests():
    names = ["model-server.yaml", "gateway.yaml"]
    return "---\n".join((FOLDER / name).read_text() for name in names)


@pytest.fixture(scope="module")
def values():
    return yaml.safe_load(VALUES.read_text())


def test_labels_names_and_ports_agree(manifests, values):
    objects, pool = by_kind(manifests), values["router"]["modelServers"]
    deployment = objects["Deployment"]["spec"]
    labels, pod = deployment["template"]["metadata"]["labels"], deployment["template"]["spec"]
    assert labels == deployment["selector"]["matchLabels"] == pool["matchLabels"]
    assert pod["serviceAccountName"] == objects["ServiceAccount"]["metadata"]["name"]
    assert values["httpRoute"]["inferenceGatewayName"] == objects["Gateway"]["metadata"]["name"]
    [container] = pod["containers"]
    [port] = container["ports"]
    assert pool["targetPorts"] == [{"number": port["containerPort"]}]
    assert f"--port={port['containerPort']}" in container["args"]
    for probe in ["startup", "readiness", "liveness"]:
        assert container[f"{probe}Probe"]["httpGet"]["port"] == port["name"]
    assert [own["name"] for own in container["volumeMounts"]] == [pod["volumes"][0]["name"]]


def test_the_router_uses_the_plugins_that_it_declares(values):
    router = values["router"]["epp"]
    config = yaml.safe_load(router["pluginsCustomConfig"][router["pluginsConfigFile"]])
    used = config["requestHandler"]["parsers"] + config["schedulingProfiles"][0]["plugins"]
    assert {own["pluginRef"] for own in used} == {own["type"] for own in config["plugins"]}
    assert f"--version {router['image']['tag']} " in VALUES.read_text()


def test_vllm_is_given_the_flags_and_the_size_of_the_vocabulary(manifests, tmp_path, monkeypatch):
    [container] = by_kind(manifests)["Deployment"]["spec"]["template"]["spec"]["containers"]
    (tmp_path / "config.json").write_text('{"vocab_size": 769}')
    (tmp_path / "python3").symlink_to(sys.executable)
    (tmp_path / "vllm").write_text('#!/bin/sh\necho "$@"')
    (tmp_path / "vllm").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    script, name, *flags = container["args"]
    script = script.replace(container["volumeMounts"][0]["mountPath"], str(tmp_path))
    given = output(run(*container["command"], script, name, *flags)).split()
    assert given == ["serve", str(tmp_path), "--max-logprobs=769", *flags]
    assert not name.startswith("-")  # the shell keeps it as $0


@pytest.fixture(scope="module")
def sources():
    if not (path := os.environ.get("TPUREC_LLM_D_SOURCES")):
        pytest.skip("needs TPUREC_LLM_D_SOURCES, a folder with the checkouts that this file names")
    return Path(path)


@pytest.fixture(scope="module")
def rendered(sources, tmp_path_factory):
    charts = tmp_path_factory.mktemp("helm") / "charts"
    shutil.copytree(sources / "llm-d-router/config/charts", charts)
    chart = charts / "llm-d-router-gateway"
    output(run("helm", "dependency", "build", "--skip-refresh", chart))
    return output(run("helm", "template", "recommender", chart, "-f", VALUES))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def validate(sources, tmp_path_factory):
    """A strict dry run on a Kubernetes API server that has the CRDs."""
    folder, token, port = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(), free_port()
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens").write_text(f"{token},test,test,system:masters")
    output(run("openssl", "genrsa", "-out", folder / "key", "2048"))
    servers = [
        f"etcd --listen-client-urls={store} --advertise-client-urls={store} "
        f"--listen-peer-urls={peer}",
        f"kube-apiserver --etcd-servers={store} --bind-address=127.0.0.1 --secure-port={port} "
        "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=. "
        "--token-auth-file=tokens --authorization-mode=RBAC --service-account-issuer=test "
        "--service-account-key-file=key --service-account-signing-key-file=key",
    ]
    client = [f"--server=https://127.0.0.1:{port}", f"--token={token}", f"--cache-dir={folder}"]
    client += [f"--kubeconfig={os.devnull}", f"--certificate-authority={folder}/apiserver.crt"]

    def kubectl(*arguments, text=None):
        return run("kubectl", *client, *arguments, text=text)

    with contextlib.ExitStack() as stack:
        for command in servers:
            stack.callback(stack.enter_context(subprocess.Popen(command.split(), cwd=folder)).kill)
        deadline = time.monotonic() + 90
        while (done := kubectl("get", "namespace", "default")).returncode:
            assert time.monotonic() < deadline, done.stderr
            time.sleep(0.5)
        output(kubectl("create", *(f"--filename={sources / own}" for own in CRDS)))
        output(kubectl("wait", "--for=condition=Established", "crd", "--all"))
        yield lambda text: kubectl(
            "apply", "--dry-run=server", "--validate=strict", "-f-", text=text
        )


def test_the_chart_knows_every_value(sources, values):
    """It has no schema, and Helm ignores a misspelt key."""

    def check(given, known):
        for key in given.keys() - {"matchLabels", "flags"}:  # which have no default
            assert key in known
            if isinstance(given[key], dict) and known[key]:
                check(given[key], known[key])

    own, router = (
        yaml.safe_load((sources / "llm-d-router/config/charts" / name / "values.yaml").read_text())
        for name in ["llm-d-router-gateway", "routerlib"]
    )
    check(values, own | {"router": router})


def test_the_route_leads_from_the_gateway_to_the_servers(manifests, rendered):
    ours, theirs = by_kind(manifests), by_kind(rendered)
    route, pool = theirs["HTTPRoute"]["spec"], theirs["InferencePool"]
    assert route["parentRefs"][0]["name"] == ours["Gateway"]["metadata"]["name"]
    assert route["rules"][0]["backendRefs"][0]["name"] == pool["metadata"]["name"]
    assert pool["spec"]["selector"] == ours["Deployment"]["spec"]["selector"]
    assert theirs["Deployment"]["metadata"]["name"] != ours["Deployment"]["metadata"]["name"]


def test_the_schemas_take_the_manifests(manifests, rendered, validate):
    output(validate(manifests))
    output(validate(rendered))


@pytest.mark.parametrize(
    "right, wrong, complaint",
    [
        ("livenessProbe:", "livenesProbe:", "unknown field"),
        ("listeners:", "listener:", "unknown field"),
        ("endpointPickerRef:", "endpointPicker:", "unknown field"),
        ("backendRefs:", "backendRef:", "unknown field"),
        ("httpHealthCheck:", "httpCheck:", "unknown field"),
        ("number: 8000", "number: 80000", "less than or equal to 65535"),
    ],
)
def test_the_schemas_refuse_a_mistake(manifests, rendered, validate, right, wrong, complaint):
    done = validate(f"{manifests}---\n{rendered}".replace(right, wrong))
    assert done.returncode and complaint in done.stderr
