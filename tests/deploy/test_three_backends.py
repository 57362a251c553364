"""The chart in a real Kubernetes, in one overlay with an agent on Slurm and one on a plain machine."""

import json
import os
import tempfile
from pathlib import Path

import pytest
import tomlkit

from lidc_agent import Pool
from lidc_agent.apps.catalog import shipped
from tests.backends.benches import on_kubernetes
from tests.lab import images
from tests.lab.clusters import BUSYBOX, LAB_IP, NOBODY, NODE_IP
from tests.lab.namespaces import sh
from tests.processes import AS_NOBODY, Sites, eventually, unpack_genomes

pytestmark = [on_kubernetes, pytest.mark.timeout(900)]
CHART = Path(__file__).parents[2] / "deploy/helm/lidc-agent"
OF_A_RELEASE = "statefulsets,serviceaccounts,roles,rolebindings,configmaps"
HELD_APP = f"""
name = "held"
command = ["sh", "-c", "echo once >>starts; echo before; until [ -e release ]; do sleep 0.1; done; echo after"]
outputs = ["starts"]
image = "{BUSYBOX}"
resources.mem = "64MiB"
"""
SERVICE_APP = """
name = "upper"
service = { name = "upper", port = 8000, path = "/upper" }
outputs = ["reply.txt"]
params = { input = { type = "file" }, status = { type = "int", default = 200 } }
resources.mem = "16MiB"
"""
SERVER = """
import email, http.server
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        head = f"Content-Type: {self.headers['Content-Type']}\\n\\n".encode()
        form = email.message_from_bytes(head + self.rfile.read(int(self.headers["Content-Length"])))
        fields = {p.get_param("name", header="Content-Disposition"): p.get_payload() for p in form.get_payload()}
        self.send_response(int(fields["status"]))
        self.end_headers()
        self.wfile.write(f"{self.path} {self.headers['Lidc-Owner']} {fields['input'].upper()}".encode())
http.server.HTTPServer(("", 8000), Handler).serve_forever()
"""


class Release:
    def __init__(self, space, name="lidc"):
        self.space, self.name = space, name
        self.image = space.cluster.load("localhost/lidc-agent:0.2.0", images.agent)
        self.state, self.lake = (space.cluster.volume(space.name, f"{name}-{v}") for v in ("state", "lake"))

    def helm(self, *words, **options):
        return sh("helm", "--namespace", self.space.name, *words, env=self.space.cluster.env, **options)

    def apply(self, **values):
        values |= {"image": {"repository": "localhost/lidc-agent"}}
        self.helm("upgrade", "--install", self.name, CHART, "-f", "-", input=json.dumps(values))

    def install(self, **values):
        self.apply(**values)
        self.wait()

    def wait(self):
        try:
            self.space.kubectl("rollout", "status", f"statefulset/{self.name}", "--timeout=200s")
        except AssertionError:
            pytest.fail(self.space.kubectl("describe", "pods"))

    def lidc(self, *words):
        return self.space.kubectl("exec", f"{self.name}-0", "--", "lidc", *words)

    def info(self):
        return json.loads(self.lidc("info", "--json"))


@pytest.fixture
def sites(in_lab):
    root = Path(tempfile.mkdtemp(dir=in_lab.root))
    root.chmod(0o777)
    with Sites(root) as sites:
        yield sites


@pytest.fixture
def home(sites):
    return sites.org("home", "--listen", f"{LAB_IP}:0")


def test_blast_gives_the_same_hits_on_all_three_and_a_job_outlives_the_agents_pod(space, slurm, sites, home):
    direct = unpack_genomes(sites.root)
    space.cluster.load("docker.io/ncbi/blast:2.12.0", images.blast)
    cloud = Release(space, "agent")
    policy = f'key = "{home.json("info")["key"]}"\n[accept]'
    token = home.lidc("invite").stdout.strip()
    cloud.install(
        org="cloud",
        cluster="k8s",
        shippedApps=["BLAST"],
        joinToken=token,
        apps={"held": HELD_APP},
        policies={"home": policy},
    )
    hpc = sites.org("hpc", "--backend", "slurm", prefix=AS_NOBODY)
    sites.connect(home, hpc)
    home.lidc("allow", "cloud")

    for cluster in ("home/main", "hpc/main", "cloud/k8s"):
        where, out = f'TARGET.Cluster == "{cluster}"', sites.root / cluster.replace("/", "-")
        job = home.json(
            "run", "BLAST", "query=lambda.fa", "reference=ecoli.fa", "--require", where, "--out", out
        )
        assert (job["cluster"], job["attempts"], (out / "hits.tsv").read_bytes()) == (cluster, 1, direct)
    ran_in_slurm = slurm.run("squeue", "--noheader", "--states=all", f"--user={NOBODY}", "--format=%T %k")
    assert ran_in_slurm.split() == ["COMPLETED", home.json("info")["user"]]
    found = {finding["subject"]: finding for finding in json.loads(cloud.lidc("doctor", "--json"))}
    assert {found[subject]["level"] for subject in ("rights", "isolation", "peers", "clock")} == {"ok"}, found
    assert {finding["subject"] for finding in hpc.json("doctor") if finding["level"] == "ok"} >= {"trial job"}

    before, job = cloud.info(), home.lidc("submit", "held", "--retries", 0).stdout.strip()
    eventually(lambda: home.lidc("logs", job).stdout == "before\n")
    space.kubectl("delete", "pod", "agent-0", "--now")
    (cloud.lake / f"work/{job}-1/work/release").touch()
    ended = home.json("wait", job)
    home.lidc("fetch", job, "--out", "held")
    assert (ended["attempts"], home.lidc("logs", job).stdout) == (1, "before\nafter\n")
    assert (sites.root / "held/starts").read_text() == "once\n"
    eventually(lambda: not space.items("jobs") and not os.listdir(cloud.lake / "work"))
    cloud.wait()
    assert cloud.info() == before
    assert before["addresses"][0].startswith(NODE_IP)
    assert not [path for path in (*cloud.state.rglob("*.key"), *cloud.lake.rglob("*.key")) if path.is_file()]


def test_a_pool_runs_on_kubernetes_and_on_slurm(space, slurm, sites, home):
    cloud, policy = (
        Release(space, "agent"),
        f'key = "{home.json("info")["key"]}"\n[accept]\napps = ["python"]',
    )
    [app] = [path.read_text() for path in shipped() if path.stem == "python"]
    cloud.install(
        org="cloud",
        cluster="k8s",
        joinToken=home.lidc("invite").stdout.strip(),
        apps={"python": f'{app}[site]\nimage = "{cloud.image}"'},
        policies={"home": policy},
    )
    hpc = sites.org("hpc", "--backend", "slurm", "--sandbox", apps={"python.toml": app})
    sites.connect(home, hpc)
    hpc.lidc("allow", "home", "--apps", "python")
    home.lidc("allow", "cloud")
    eventually(lambda: [len(app["clusters"]) for app in home.json("apps") if app["name"] == "python"] == [2])
    for cluster, count in (
        ("cloud/k8s", lambda: len(space.items("jobs"))),
        ("hpc/main", lambda: len(slurm.run("squeue", "--noheader").splitlines())),
    ):
        with Pool(1, dir=home.dir, mem="128MiB", require=f'TARGET.Cluster == "{cluster}"') as pool:
            assert list(pool.map(lambda n: n * n, range(500))) == [n * n for n in range(500)]
            assert count() == 1


def test_our_own_cluster_dials_out_with_namespace_rights_serves_a_service_and_outlasts_its_release(
    space, sites, home
):
    cloud = Release(space, "agent")
    space.pod("upper", ["python3", "-c", SERVER], cloud.image)
    space.kubectl("expose", "pod", "upper", "--port=8000")
    values = {
        "joinToken": home.lidc("invite", "--cluster", "k8s").stdout.strip(),
        "service": {"type": "None"},
        "rbac": {"clusterWide": False},
        "offer": {"cpu": 2, "mem": "1GiB"},
        "apps": {"upper": SERVICE_APP},
    }
    cloud.install(**values)
    before = cloud.info()
    assert (before["cluster"], before["addresses"], before["key"]) == (
        "home/k8s",
        [],
        home.json("info")["key"],
    )

    cloud.helm("uninstall", "agent", "--cascade=foreground")
    eventually(lambda: not space.kubectl("get", OF_A_RELEASE, "--field-selector=metadata.name=agent"))
    cloud.install(**values | {"attributes": {"Region": "EU"}})
    assert cloud.info() == before
    (sites.root / "words").write_text("acgt")
    home.lidc("run", "upper", "input=words", "--require", 'TARGET.Region == "EU"', "--out", "reply")
    assert (sites.root / "reply/reply.txt").read_text() == f"/upper {home.json('info')['user']} ACGT"
    refused = home.lidc("run", "upper", "input=words", "status=422", status=1).stderr
    assert "answered 422" in refused and "ACGT" in refused
    broken = home.json("run", "upper", "input=words", "status=503", "--retries", 1, status=1)
    assert (broken["attempts"], "answered 503" in broken["reason"]) == (2, True)


def test_keys_reach_the_secret_after_a_failed_write_and_outlast_an_upgrade(space):
    cloud = Release(space, "agent")

    def set_up_restarts():
        statuses = [s for pod in space.items("pods") for s in pod["status"].get("initContainerStatuses", ())]
        return sum(status["restartCount"] for status in statuses)

    def keys():
        return space.cluster.get("secret", "agent-keys", "--namespace", space.name).get("data", {})

    space.kubectl("create", "quota", "held", "--hard=pods=0")
    cloud.apply(org="cloud", cluster="k8s")
    space.kubectl("patch", "secret", "agent-keys", "-p", '{"immutable": true}')
    space.kubectl("delete", "quota", "held")
    eventually(set_up_restarts, 200)
    secret = space.cluster.get("secret", "agent-keys", "--namespace", space.name) | {"immutable": False}
    space.kubectl("replace", "--force", "-f", "-", input=json.dumps(secret))
    cloud.wait()
    before, saved = cloud.info(), keys()
    assert {"root.key", "agent.key", "agent.cert"} <= set(saved)

    cloud.install(org="cloud", cluster="k8s", attributes={"Region": "EU"})
    assert (cloud.info(), keys()) == (before, saved)


@pytest.mark.long
def test_a_user_is_told_of_a_limit_range_and_of_a_dead_node_and_her_job_moves(space, sites):
    space.create("LimitRange", "limits", {"limits": [{"type": "Container", "max": {"memory": "1Gi"}}]})
    site = sites.org("cloud", "--backend", "kubernetes", apps={"held.toml": HELD_APP}, start=False)
    settings = tomlkit.parse((site.dir / "lidc.toml").read_text())
    settings["kubernetes"] = {"kubeconfig": str(space.cluster.kubeconfig), "namespace": space.name}
    settings["folders"] = {"work": str(space.lake)}
    (site.dir / "lidc.toml").write_text(tomlkit.dumps(settings))

    def submit(*options):
        job = site.lidc("submit", "held", "--lease", "20s", *options).stdout.strip()
        eventually(lambda: site.lidc("logs", job).stdout == "before\n")
        return job

    with space.cluster.second_node() as node:
        site.start()
        space.kubectl("cordon", "node")
        try:
            moving, once = submit(), submit("--retries", 0)
        finally:
            space.kubectl("uncordon", "node")
        node.cut_off()
        too_large = site.lidc("submit", "held", "--mem", "2GiB").stdout.strip()
        assert "mem 2GiB to 1GiB would fit" in site.lidc("why", too_large).stdout
        eventually(lambda: "its node is not ready" in site.json("status", moving)["reason"], 200)
        ended = site.json("wait", once, status=1)
        assert (ended["attempts"], "outcome unknown" in ended["reason"]) == (1, True), ended
        eventually((space.lake / f"{moving}-2/work/starts").exists)
        (space.lake / f"{moving}-2/work/release").touch()
        assert site.json("wait", moving)["attempts"] == 2
        eventually(lambda: not space.items("jobs"))
