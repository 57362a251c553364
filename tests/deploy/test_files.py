"""What can be checked of deploy/ without starting it."""

import configparser
import json
import subprocess
from pathlib import Path

import pytest
import yaml

import tests.lab.clusters  # noqa: F401  It puts helm on PATH.
from lidc_agent.apps.catalog import shipped
from lidc_agent.backends.kubernetes.checkup import LIMIT_RIGHTS, RIGHTS
from tests.requirements import need_program

DEPLOY = Path(__file__).parents[2] / "deploy"
NEEDED = {"org": "a", "cluster": "k8s", "image": {"repository": "example.org/lidc"}}


def template(values):
    command = [need_program("helm"), "template", "lidc", DEPLOY / "helm/lidc-agent", "-f", "-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def rendered(**values):
    done = template(NEEDED | values)
    assert done.returncode == 0, done.stderr
    return {
        (made["kind"], made["metadata"]["name"]): made for made in yaml.safe_load_all(done.stdout) if made
    }


def test_the_role_has_what_the_backend_needs_and_otherwise_only_named_objects():
    rules = rendered()["Role", "lidc"]["rules"]
    granted = {kind: tuple(r["verbs"]) for r in rules if "resourceNames" not in r for kind in r["resources"]}
    assert granted == RIGHTS | LIMIT_RIGHTS
    assert not [kind for kind, _ in rendered(rbac={"clusterWide": False}) if kind.startswith("Cluster")]


def test_the_probes_ask_the_monitoring_port_and_the_api_stays_on_loopback():
    made = rendered(logFormat="json")
    [agent] = made["StatefulSet", "lidc"]["spec"]["template"]["spec"]["containers"]
    http = json.loads(made["ConfigMap", "lidc"]["data"]["values.json"])["settings"]["http"]
    ports = {port["name"]: port["containerPort"] for port in agent["ports"]}
    for kind, path in (("startup", "/readyz"), ("readiness", "/readyz"), ("liveness", "/healthz")):
        asked = agent[f"{kind}Probe"]["httpGet"]
        assert (asked["path"], f"0.0.0.0:{ports[asked['port']]}") == (path, http["monitor"])
    assert (http["listen"], agent["command"][-2:]) == ("127.0.0.1:6465", ["--log-format", "json"])


def test_every_shipped_app_can_be_named():
    names = [path.stem for path in shipped()]
    assert (
        json.loads(rendered(shippedApps=names)["ConfigMap", "lidc"]["data"]["values.json"])["shippedApps"]
        == names
    )


def test_a_load_balancer_takes_the_port_and_the_annotations():
    service = rendered(service={"type": "LoadBalancer", "port": 443, "annotations": {"a": "b"}})[
        "Service", "lidc"
    ]
    assert (service["spec"]["type"], service["metadata"]["annotations"]) == ("LoadBalancer", {"a": "b"})
    assert [(port["port"], port["targetPort"]) for port in service["spec"]["ports"]] == [(443, 6464)]


def test_the_token_is_only_in_a_secret_and_files_arrive_unchanged():
    text = 'key = "{{ .Release.Name }}"\r\n# é: - [\n'
    made = rendered(joinToken="lidc1-secret", policies={"lab-b": text})
    assert text in made["ConfigMap", "lidc"]["data"].values()
    assert ("Secret", "lidc-token") in made and "lidc1-secret" not in json.dumps(list(made.values()))


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"org": ""}, "set org and cluster"),
        ({"org": "Lab B"}, "org"),
        ({"image": {}}, "set image.repository"),
        ({"jointoken": "x"}, "jointoken"),
        ({"offer": {"memory": "1Gi"}}, "memory"),
    ],
)
def test_a_wrong_value_is_named(values, words):
    done = template(NEEDED | values)
    assert (done.returncode, words in done.stderr) == (1, True), done.stderr


@pytest.mark.parametrize("kind", ["system", "user"])
def test_systemd_takes_the_unit_and_leaves_jobs_running(kind, tmp_path):
    text = (DEPLOY / f"systemd/{kind}/lidc-agent.service").read_text()
    unit = configparser.RawConfigParser()
    unit.read_string(text)
    assert "/opt/slurm/bin" in unit["Service"]["Environment"]
    assert "kill -HUP $MAINPID" in unit["Service"]["ExecReload"]
    program, word = unit["Service"]["ExecStart"].split()
    (tmp_path / "lidc-agent.service").write_text(text.replace(program, "/bin/true"))
    done = subprocess.run(
        [need_program("systemd-analyze"), "verify", "--man=no", tmp_path / "lidc-agent.service"],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "lidc-agent.service:" in done.stderr) == (0, False), done.stderr
    assert (word, unit["Service"]["KillMode"]) == ("agent", "process")
