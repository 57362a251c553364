"""The admin's commands on real backends, from the command line and over HTTP."""

import os
import pty
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor

from tests.backends.benches import on_kubernetes, on_slurm
from tests.lab.clusters import BUSYBOX
from tests.processes import LIDC, SHELL_APP, eventually
from tests.web.api import Api

SLEEP = "script=sleep 600"


def with_guest(sites, host):
    guest = sites.org("guest", apps={})
    sites.connect(host, guest)
    return guest


def add_to_policy(host, org, text):
    with open(host.dir / f"policies/{org}.toml", "a") as file:
        file.write(f"\n{text}\n")
    host.lidc("allow", org)


def running_here(host, count=1):
    return eventually(
        lambda: len(rows := host.json("jobs", "--here", "--state", "running")) == count and rows
    )


def stays_away(guest, job, words):
    eventually(
        lambda: (found := guest.json("status", job))["state"] == "Pending" and words in found["reason"]
    )


@on_slurm
def test_on_slurm_a_partner_is_booked_to_its_account_and_scancel_keeps_its_job_away(slurm, sites):
    hpc = sites.org("hpc", "--backend", "slurm", apps={"sh.toml": SHELL_APP}, start=False)
    hpc.configure("slurm", 'poll = "1s"\naccount = "physics"')
    guest = with_guest(sites, hpc.start())
    add_to_policy(hpc, "guest", '[accept.slurm]\naccount = "guests"\npartition = "big"\nqos = "low"')

    def refusal():
        told = guest.json("submit", "sh", SLEEP, "--time", "1h", "--dry-run", status=None)
        return told["clusters"][0]["reason"]

    eventually(lambda: refusal() == "the job asks for 1h, and it allows 10m")
    theirs, ours = (site.lidc("submit", "sh", SLEEP).stdout.strip() for site in (guest, hpc))
    ids = {row["org"]: row["backend_id"] for row in running_here(hpc, 2)}
    sacct = "sacct", "-XnP", f"--jobs={ids['guest']},{ids['hpc']}", "--format=Account,Partition,QOS,State"
    booked = ["guests|big|low|RUNNING", "physics|single|normal|RUNNING"]
    eventually(lambda: sorted(slurm.run(*sacct).split()) == booked)

    slurm.run("scancel", ids["guest"])
    stays_away(guest, theirs, "its admin cancelled the job in Slurm")
    [row] = hpc.json("jobs", "--here", "--backend-id", f"{ids['guest']}.batch")
    assert (row["id"], row["user"], row["state"]) == (theirs, "founder", "Cancelled")
    assert [(row["job"], row["backend_id"]) for row in hpc.json("usage", "--jobs")] == [
        (theirs, ids["guest"])
    ]

    slurm.run("sbatch", "-c3", "--mem=64M", "-o/dev/null", "--wrap=sleep 600")
    queued = hpc.lidc("submit", "sh", SLEEP, "--cpu", 3, "--retries", 0).stdout.strip()
    stays_away(hpc, queued, "in the queue")
    hpc.lidc("pause")
    stays_away(hpc, queued, "paused by its admin")
    hpc.lidc("cancel", "--here", ours)
    hpc.lidc("pause", "--wait")
    assert "lidc-" not in slurm.run("squeue", "--noheader", "--format=%j")


@on_kubernetes
def test_on_kubernetes_pods_carry_their_owner_and_kubectl_delete_keeps_a_job_away(space, sites):
    app = f'image = "{BUSYBOX}"\n{SHELL_APP}'
    k8s = sites.org("k8s", "--backend", "kubernetes", apps={"sh.toml": app}, start=False)
    k8s.configure("kubernetes", f'kubeconfig = "{space.cluster.kubeconfig}"\nnamespace = "{space.name}"')
    k8s.configure("folders", f'work = "{space.lake}"')
    guest = with_guest(sites, k8s.start())
    priority = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "guests"}}
    space.cluster.apply(priority | {"value": -5})
    selector = f'node_selector = {{ pool = "{space.name}" }}'
    add_to_policy(k8s, "guest", f'[accept.kubernetes]\npriority_class = "guests"\n{selector}')
    job = guest.lidc("submit", "sh", SLEEP).stdout.strip()
    stays_away(guest, job, "no usable node")

    space.cluster.kubectl("label", "--overwrite", "node", "node", f"pool={space.name}")
    [row] = running_here(k8s)
    [pod] = space.cluster.get("pods", "-n", space.name, "-l", "lidc-agent/org=guest,lidc-agent/user=founder")[
        "items"
    ]
    assert (pod["metadata"]["name"], pod["spec"]["priority"]) == (row["backend_id"], -5)
    assert pod["spec"]["nodeSelector"]["pool"] == space.name
    space.kubectl("delete", "pod", row["backend_id"])
    stays_away(guest, job, "its admin deleted its Job or its pod")
    [ended] = k8s.json("jobs", "--here", "--backend-id", f"job.batch/lidc-{job}-1")
    assert (ended["backend_id"], ended["state"]) == (row["backend_id"], "Cancelled")


def test_over_http_an_admin_sees_cancels_bars_and_pauses_and_a_user_cannot(sites):
    host = sites.org("host", apps={"sh.toml": SHELL_APP})
    guest = with_guest(sites, host)
    admin, user = Api.of(host, "--admin"), Api.of(host, "--user", "ada")
    job = guest.lidc("submit", "sh", SLEEP).stdout.strip()
    assert running_here(host) == admin.get("/v1/here?org=guest").json["jobs"]

    for path in ("here/cancel", "pause", "resume", "reload"):
        user.ask("POST", f"/v1/{path}", {}, status=403)
    user.ask("POST", "/v1/deny", {"name": "guest"}, status=403)
    user.get("/v1/here", status=403)
    admin.ask("POST", "/v1/here/cancel", {}, status=400)
    admin.ask("POST", "/v1/here/cancel", {"org": "guest", "user": ""}, status=400)
    host.lidc("cancel", "--here", "--org", "guest", "--state", "", "--yes", status=2)
    for typed in (job, job.partition("-")[2][:6]):
        assert f"`lidc cancel --here {job}`" in host.lidc("cancel", typed, status=1).stderr
    assert "at least four characters" in host.lidc("cancel", "--here", job[:3], status=2).stderr
    admin.ask("POST", "/v1/here/cancel", {"user": "founder@guest", "reason": "too loud"})
    stays_away(guest, job, "too loud")
    assert (len(admin.get("/v1/usage/jobs").json["rows"]), user.get("/v1/usage/jobs").json["rows"]) == (1, [])

    assert admin.ask("POST", "/v1/pause", {"reason": "new disks"}).json["paused"]
    [peer] = eventually(lambda: [peer for peer in guest.json("peers") if peer["paused"]])
    assert (peer["paused"], peer["takes_our_jobs"]) == ("paused by its admin (new disks)", False)
    assert not admin.ask("POST", "/v1/resume").json["paused"]
    admin.ask("POST", "/v1/deny", {"name": "founder@guest"})
    later = guest.lidc("submit", "sh", "script=true").stdout.strip()
    stays_away(guest, later, "barred founder@guest")
    admin.ask("POST", "/v1/allow", {"name": "founder@guest"})
    guest.lidc("wait", later)
    settings = host.dir.joinpath("lidc.toml").read_text()
    host.configure("attributes", 'Region = "EU"')
    assert "now in force: attributes" in admin.ask("POST", "/v1/reload").json["message"]
    host.configure("attributes", "Region = ")
    assert "the old settings stay" in str(admin.ask("POST", "/v1/reload", status=422).json)
    host.dir.joinpath("lidc.toml").write_text(settings)
    by_token = [
        entry["event"] for entry in host.json("audit") if f"token {admin.token_id}" in entry["detail"]
    ]
    assert by_token == ["cancelled", "paused", "resumed", "denied", "allowed", "settings", "settings"]

    users = [f"user{number}" for number in range(8)]
    with ThreadPoolExecutor(len(users)) as pool:
        list(pool.map(lambda name: admin.ask("POST", "/v1/deny", {"name": f"{name}@guest"}), users))
    assert sorted(tomllib.loads((host.dir / "policies/guest.toml").read_text())["barred_users"]) == users


def test_on_a_terminal_leave_asks_first_and_names_pause(sites):
    host = sites.org("host", apps={})
    with_guest(sites, host)
    ours, its = pty.openpty()
    os.write(ours, b"\n")
    done = subprocess.run([*LIDC, "leave"], env=host.env, stdin=its, stderr=its, stdout=its, timeout=60)
    assert (done.returncode, b"`lidc pause`" in os.read(ours, 4096)) == (1, True)
    assert "left" not in [entry["event"] for entry in host.json("audit")]
    os.close(ours)
    os.close(its)
