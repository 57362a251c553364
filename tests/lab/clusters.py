"""A real Kubernetes and a real Slurm, inside a Lab."""

import itertools
import json
import os
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.lab import images
from tests.lab.namespaces import HERE, sh
from tests.processes import eventually
from tests.requirements import need_program

# Where .ci/run installs the programs that Debian lacks.
os.environ["PATH"] += (
    f":{HERE.parents[1]}/.tools/kubernetes/bin:{HERE.parents[1]}/.tools/apptainer/bin:/usr/sbin"
)

LAB_IP, NODE_IP = "10.200.0.1", "10.200.0.2"
# The second Kubernetes node is behind the first.
GATEWAY_IP, SECOND_IP = "10.201.0.1", "10.201.0.2"
BUSYBOX = "localhost/busybox:1"
NOBODY = 65534


class Slurm:
    """slurm.sh lists its nodes, partitions, accounts and QOS. The default partition has one node."""

    def __init__(self, lab):
        for program in ("slurmctld", "slurmd", "slurmdbd", "mariadbd", "munged", "sbatch"):
            need_program(program)
        self.folder = lab.root / "slurm"
        self.folder.mkdir()
        self.env = {"SLURM_CONF": str(self.folder / "slurm.conf")}
        self.init = lab.machine("slurm.sh", lab.network, self.folder)
        eventually(lambda: (self.folder / "started").exists() or not self.init.is_running())
        assert self.init.is_running(), (self.folder / "init.log").read_text()
        with lab.inside():
            eventually(self.is_idle)

    def is_idle(self):
        return set(self.run("sinfo", "--noheader", "--format=%T").split()) == {"idle"}

    def run(self, *argv):
        return sh(*argv, env=os.environ | self.env, cwd="/tmp")

    def fill(self, jobs=1):
        """Other people's work, on every CPU. Returns the jobs' ids."""
        sbatch = ["sbatch", "--parsable", "--cpus-per-task=4", "--mem=64M", "--output=/dev/null"]
        ids = [self.run(*sbatch, "--wrap=sleep 600").strip() for _ in range(jobs)]
        eventually(
            lambda: self.run("squeue", "--noheader", "--states=running", "--format=%i").split() == ids[:1]
        )
        return ids

    def clear(self):
        for job in self.run("squeue", "--noheader", "--format=%i").split():
            self.run("scancel", job)
        eventually(lambda: not self.run("squeue", "--noheader"))

    @contextmanager
    def changed(self, subject, change, undo):
        """`scontrol update`, for a while."""
        self.run("scontrol", "update", subject, *change.split())
        try:
            yield
        finally:
            self.run("scontrol", "update", subject, *undo.split())

    @contextmanager
    def maintenance(self, start, nodes="ALL"):
        details = f"starttime={start} duration=60 users=root flags=maint,ignore_jobs nodes={nodes}"
        self.run("scontrol", "create", "reservation", "reservationname=works", *details.split())
        try:
            yield
        finally:
            self.run("scontrol", "delete", "reservation=works")

    def restart_controller(self, edit=lambda text: text):
        """With the edited slurm.conf. With no `edit` function, it stays down."""
        for process in self.init.children():
            if process.name() == "slurmctld":
                process.terminate()
                eventually(lambda process=process: not process.is_running())
        if edit:
            conf = Path(self.env["SLURM_CONF"])
            conf.write_text(edit(conf.read_text()))
            self.run("nsenter", "--target", self.init.pid, "--all", "slurmctld")
            eventually(
                lambda: "UP" in subprocess.run(["scontrol", "ping"], capture_output=True, text=True).stdout
            )


class Kubernetes:
    def __init__(self, lab):
        for program in (
            "kubelet",
            "kube-apiserver",
            "etcd",
            "coredns",
            "helm",
            "containerd",
            "iptables",
            "openssl",
        ):
            need_program(program)
        self.folder, self._numbers, self._loaded = lab.root / "kubernetes", itertools.count(), set()
        self.folder.mkdir()
        self.kubeconfig = self.folder / "admin.conf"
        self.env = os.environ | {"KUBECONFIG": str(self.kubeconfig), "HOME": str(self.folder)}
        self._lab = lab
        self.network = node = lab.new_network()
        sh(
            "nsenter",
            f"--net={lab.network}",
            *f"ip link add lab type veth peer name eth0 netns {node}".split(),
        )
        for network, device, address in ((lab.network, "lab", LAB_IP), (node, "eth0", NODE_IP)):
            sh(
                "nsenter",
                f"--net={network}",
                "sh",
                "-ec",
                f"ip address add {address}/24 dev {device}; ip link set {device} up",
            )
        sh("nsenter", f"--net={lab.network}", "ip", "route", "add", "10.244.0.0/24", "via", NODE_IP)
        self.init = lab.machine("kubernetes.sh", node, self.folder, IP=NODE_IP, SECOND_IP=SECOND_IP)
        with lab.inside():
            eventually(
                lambda: self.kubeconfig.exists() and self.succeeds("get", "serviceaccount", "default"), 200
            )
            self._prepare("node", self.init)

    def _prepare(self, name, init):
        eventually(lambda: self.succeeds("get", "node", name), 200)
        self._import(init, "localhost/pause:1", images.busybox, ["sleep", "2147483647"])
        self._import(init, BUSYBOX, images.busybox)
        eventually(lambda: not self.get("node", name)["spec"].get("taints"), 200)

    @contextmanager
    def second_node(self, kubelet=""):
        """A node called `second`, for as long as a test needs it. `kubelet` has further lines of its settings."""
        number, network = next(self._numbers), self._lab.new_network()
        folder = self._lab.root / f"second-{number}"
        folder.mkdir()
        node = SecondNode(network)
        _ip(self.network, f"link add second type veth peer name eth0 netns {network}")
        _ip(self.network, f"address add {GATEWAY_IP}/24 dev second", "link set second up")
        _ip(network, f"address add {SECOND_IP}/24 dev eth0", "link set eth0 up")
        node.reconnect()
        settings = {"NODE": "second", "IP": SECOND_IP, "PODS": "10.244.1.0/24", "KEYS": str(self.folder)}
        init = self._lab.machine("kubernetes-worker.sh", network, folder, KUBELET=kubelet, **settings)
        node.logs = folder / "log" / "pods"
        try:
            self._prepare("second", init)
            yield node
        finally:
            init.kill()
            _ip(self.network, "link delete second")
            self.kubectl(
                "delete",
                "pods",
                "--all-namespaces",
                "--field-selector=spec.nodeName=second",
                "--force",
                "--wait=false",
            )
            self.kubectl("delete", "node", "second", "--ignore-not-found")

    def kubectl(self, *words, **options):
        return sh("kubectl", *words, env=self.env, **options)

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "-o", "json"))

    def apply(self, *objects):
        self.kubectl(
            "apply", "-f", "-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        )

    def load(self, tag, build, command=()):
        """Put an image on the first node."""
        if tag not in self._loaded:
            self._import(self.init, tag, build, command)
            self._loaded.add(tag)
        return tag

    def _import(self, init, tag, build, command=()):
        archive = images.pack(build(self.folder / f"image-{next(self._numbers)}"), tag, command)
        sh("nsenter", "-t", init.pid, *["-m", "-n", "-p", "ctr", "-n", "k8s.io", "images", "import"], archive)

    def volume(self, namespace, claim):
        """A folder as the volume for a claim, which need not exist yet."""
        folder = self.folder / f"{namespace}-{claim}"
        folder.mkdir()
        os.chown(folder, 65532, 65532)  # fsGroup does this for real volumes, and not for hostPath.
        spec = {
            "capacity": {"storage": "1Ti"},
            "accessModes": ["ReadWriteOnce"],
            "hostPath": {"path": str(folder)},
            "claimRef": {"namespace": namespace, "name": claim},
        }
        self.apply(
            {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": folder.name}, "spec": spec}
        )
        return folder

    def space(self):
        """A new namespace that admits only `restricted` pods, with the claim lidc-lake."""
        name = f"test-{next(self._numbers)}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        space = Space(self, name)
        space.lake = space.claim("lidc-lake")
        return space

    def succeeds(self, *words):
        assert self.init.is_running(), (self.folder / "init.log").read_text()
        return subprocess.run(["kubectl", *words], env=self.env, capture_output=True).returncode == 0


def _ip(network, *commands):
    for command in commands:
        sh("nsenter", f"--net={network}", "ip", *command.split())


@dataclass
class SecondNode:
    network: str
    logs: Path = None

    def cut_off(self):
        """It cannot reach the control plane. Its pods go on running, and still have the volume."""
        _ip(self.network, f"route delete {NODE_IP}")

    def reconnect(self):
        _ip(self.network, f"route add {NODE_IP} via {GATEWAY_IP}")


@dataclass
class Space:
    cluster: Kubernetes
    name: str
    lake: Path = None

    def kubectl(self, *words, **options):
        return self.cluster.kubectl("--namespace", self.name, *words, **options)

    def items(self, kind):
        return self.cluster.get(kind, "--namespace", self.name)["items"]

    def create(self, kind, name, spec, api="v1", **metadata):
        metadata |= {"name": name, "namespace": self.name}
        self.cluster.apply({"apiVersion": api, "kind": kind, "metadata": metadata, "spec": spec})

    def claim(self, name):
        folder = self.cluster.volume(self.name, name)
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
        self.create("PersistentVolumeClaim", name, spec)
        self.kubectl("wait", f"pvc/{name}", "--for=jsonpath={.status.phase}=Bound", "--timeout=100s")
        return folder

    def pod(self, name, command, image=BUSYBOX, resources=None):
        """Someone else's."""
        guarded = {
            "runAsNonRoot": True,
            "runAsUser": 1000,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        container = {"name": name, "image": image, "command": command, "securityContext": guarded}
        spec = {
            "terminationGracePeriodSeconds": 0,
            "containers": [container | {"resources": {"limits": resources}}],
        }
        self.create("Pod", name, spec, labels={"name": name})
        self.kubectl("wait", f"pod/{name}", "--for=condition=Ready", "--timeout=100s")

    def clear(self):
        self.kubectl("delete", "jobs,statefulsets,pods", "--all", "--now")
