"""Jobs that bring a conda environment, at real agents on each backend."""

import os
import secrets
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from lidc_agent import Client
from tests.backends.benches import on_kubernetes, on_slurm
from tests.conda.channel import with_greet
from tests.docs.pages import blocks, shell
from tests.isolation import isolation_by
from tests.lab import images
from tests.lab.clusters import BUSYBOX
from tests.lab.namespaces import sh
from tests.processes import Sites, eventually
from tests.requirements import need_program
from tests.web.api import Api

on_one_pair = pytest.mark.xdist_group("conda")
LOCK = "lidc-conda.lock"
ENVIRONMENT = "dependencies:\n  - greet\n  - word=1\n  - probe\nvariables:\n  PLACE: far away\n"
# What a package's script finds around it.
PROBE = 'echo "$PREFIX $PKG_NAME $(ls /job/inputs | xargs) ${SECRET-}" >"$PREFIX/share/probed"'
GREETING = "hello from /job/conda, glad far away\n"


def equip(site, folder):
    """Gives a user a project folder, a cache and a channel of her own."""
    channel = with_greet(folder / "channel")
    channel.add("probe", post_link=PROBE, depends=["word"])
    site.cwd = folder / "project"
    site.cwd.mkdir()
    site.env |= {"XDG_CACHE_HOME": str(folder / "cache"), "CONDA_CHANNELS": channel.url, "CONDARC": "/none"}
    (site.cwd / "environment.yml").write_text(ENVIRONMENT)
    return channel


def runner_for(sites, *homes, options=()):
    partner = sites.org("lab", *options, apps={})
    partner.lidc("apps", "add", "command", "--yes")
    sites.connect(partner, *homes)
    for home in homes:
        partner.lidc("allow", home.name, "--add-app", "command")
    for home in homes:
        eventually(lambda home=home: home.json("peers")[0]["takes_our_jobs"] and home.json("apps"))
    return partner


def builds(site):
    return site.log.read_text().count("installed the conda environment")


def prefixes(site):
    return sorted(site.dir.glob("work/conda/*"))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    isolation_by("bubblewrap")
    with Sites(tmp_path_factory.mktemp("conda")) as sites:
        home = sites.org("uni-a", apps={})
        yield home, runner_for(sites, home, options=("--cpu", 100, "--mem", "100GiB"))


@pytest.fixture
def home(pair):
    return pair[0]


@pytest.fixture
def partner(pair):
    return pair[1]


@pytest.fixture
def channel(home, tmp_path):
    return equip(home, tmp_path)


def brings_its_software(home, *options):
    script = "greet; ls -A; cd $CONDA_PREFIX; cat share/probed; touch x share/word 2>&1 | grep -c Read-only"
    words = "exec", *options, "--env", "SECRET=1", "--conda"
    first = home.lidc(*words, "environment.yml", "--", "sh", "-c", script)
    assert first.stdout == f"{GREETING}/job/conda probe builder.py environment rattler \n2\n"
    assert home.lidc(*words, LOCK, "--env", "MOOD=calm", "--", "greet").stdout == GREETING.replace(
        "glad", "calm"
    )
    return first


@on_one_pair
def test_an_environment_is_sent_and_built_once_and_its_lock_gives_the_same_again(
    home, partner, channel, tmp_path
):
    before = builds(partner)
    assert "Putting 3 packages" in brings_its_software(home).stderr
    lock = (home.cwd / LOCK).read_text()
    assert lock == home.lidc("conda", "lock", "environment.yml").stdout

    # Neither the channel nor her cache is needed any more.
    shutil.rmtree(channel.root)
    shutil.rmtree(tmp_path / "cache")
    again = home.lidc("exec", "--conda", LOCK, "--sweep", "k=1,2", "--output", "x", "--shell", "greet {k} >x")
    assert "Putting" not in again.stderr
    assert [(home.cwd / "k=2" / name).read_text() for name in ("x", LOCK)] == [GREETING, lock]
    assert builds(partner) == before + 1
    for agent in (home, partner):
        assert not [one for one in psutil.Process(agent.process.pid).memory_maps() if "rattler" in one.path]


@on_one_pair
def test_a_package_is_in_the_lake_once_whatever_the_environments(home, channel):
    large = channel.add("large", files={"share/noise": secrets.token_hex(100_000)})
    names = {home.lidc("conda", "put", "large", other).stdout for other in ("word=1", "word=2")}
    sizes = [blob.stat().st_size for blob in home.dir.glob("lake/blobs/*")]
    assert (len(names), sizes.count(large.stat().st_size)) == (2, 1)


@on_one_pair
def test_a_hundred_jobs_that_arrive_together_build_it_once(home, partner, channel, monkeypatch):
    for name in ("XDG_CACHE_HOME", "CONDA_CHANNELS", "CONDARC"):
        monkeypatch.setenv(name, home.env[name])
    before = builds(partner)
    with Client(home.dir) as client, ThreadPoolExecutor(100) as threads:
        jobs = threads.map(lambda _: client.exec(["greet"], conda="greet", mem="256MiB"), range(100))
        ended = [client.wait(job) for job in list(jobs)]
        assert {(job.state, job.attempts) for job in ended} == {("Completed", 1)}
        assert client.put_conda(["greet"]).endswith("/conda-linux-64")
    assert builds(partner) == before + 1


@on_one_pair
def test_what_cannot_be_solved_or_run_fails_on_her_machine(home, channel):
    jobs = home.json("jobs")
    refusal = home.lidc("exec", "--conda", "greet word=7", "--", "greet", status=1).stderr
    assert "cannot be solved for linux-64" in refusal and "word 7.*" in refusal
    arm = home.lidc("exec", "--conda", "greet", "--conda-platform", "linux-aarch64", "--", "greet", status=1)
    assert "lab/main: its platform is linux-64" in arm.stderr
    assert home.json("jobs") == jobs


@on_one_pair
def test_a_failed_build_leaves_nothing_and_says_why(home, partner, channel, tmp_path):
    channel.add("broken", post_link=f"touch {tmp_path}/escaped 2>/dev/null; echo no such database; exit 3")
    kept = prefixes(partner)
    for _ in range(2):
        failure = home.lidc("exec", "--conda", "broken", "--", "true", status=1).stderr
        assert "post-link script of broken" in failure and "no such database" in failure
    assert partner.log.read_text().count("post-link script of broken, which has no network, failed") == 3
    eventually(lambda: not list(partner.dir.glob("work/conda-*")))
    assert (prefixes(partner), (tmp_path / "escaped").exists()) == (kept, False)


@on_one_pair
def test_a_cluster_with_too_old_a_glibc_says_what_to_set(home, channel, monkeypatch):
    channel.add("modern", depends=["__glibc >=2.99"])
    monkeypatch.setitem(home.env, "CONDA_OVERRIDE_GLIBC", "2.99")
    failure = home.lidc("exec", "--conda", "modern", "--retries", 0, "--", "true", status=1).stderr
    assert f"CONDA_OVERRIDE_GLIBC={os.confstr('CS_GNU_LIBC_VERSION').split()[1]}" in failure


@on_one_pair
def test_http_names_an_environment_that_is_in_the_lake(home, channel):
    name = home.lidc("conda", "put", "environment.yml", "--under", "uni-a/envs/greet").stdout.strip()
    assert name == "lake:uni-a/envs/greet/conda-linux-64"
    api, params = Api.of(home), {"arg": ["sh", "-c", "greet >a"], "conda": name}
    greeting, lock = api.wait(api.submit("app=command", {"params": params}).json["id"])["outputs"]
    assert (api.get(greeting).content.decode(), LOCK in lock) == (GREETING, True)
    refused = api.submit("app=command", {"params": params | {"conda": "lake:uni-a/envs/greet"}}, status=400)
    assert b"lidc conda put" in refused.content


@on_one_pair
def test_a_prefix_that_a_purge_has_thinned_is_built_again(home, partner, channel):
    known = set(prefixes(partner))
    home.lidc("exec", "--conda", "greet", "--", "greet")
    [prefix] = set(prefixes(partner)) - known
    (prefix / "prefix/share/word").unlink()
    os.utime(prefix / "count", (0, 0))
    assert home.lidc("exec", "--conda", "greet", "--", "greet").stdout.startswith("howdy")
    eventually(lambda: not prefix.exists())


def test_each_org_has_its_own_build_within_its_quota_and_one_in_use_stays(sites, tmp_path):
    isolation_by("bubblewrap")
    a, b = sites.org("a", apps={}), sites.org("b", apps={})
    partner, channel = runner_for(sites, a, b), equip(a, tmp_path)
    b.cwd, b.env = a.cwd, a.env | {"LIDC_DIR": str(b.dir)}
    for name in ("one", "two"):
        channel.add(name, files={f"share/{name}": "x" * 2 * 2**20})
    with open(partner.dir / "policies/a.toml", "a") as policy:
        policy.write('\n[accept.quota]\nstorage = "3MiB"\n')
    partner.lidc("policy", "check")

    held = "until [ -e release ]; do sleep 0.1; done; wc -c <$CONDA_PREFIX/share/one"
    job = a.lidc("exec", "--detach", "--conda", "one", "--shell", f"echo up; {held}").stdout.strip()
    eventually(lambda: a.lidc("logs", job).stdout)
    [first] = prefixes(partner)
    partner.stop(kill=True)
    partner.start()
    refusal = a.lidc("exec", "--conda", "two", "--retries", 0, "--", "true", status=1).stderr
    assert "over its storage quota of 3MiB" in refusal
    (partner.dir / f"work/{job}-1/work/release").touch()
    assert (a.json("wait", job)["attempts"], a.lidc("logs", job).stdout) == (1, f"up\n{2 * 2**20}\n")

    for user in (a, b):
        user.lidc("exec", "--conda", "two", "--mem", "900MiB", "--", "true")
    eventually(lambda: not first.exists())
    assert (len(prefixes(partner)), builds(partner)) == (2, 3)


def test_a_build_that_a_crash_or_a_cancel_cuts_short_is_never_used(sites, tmp_path):
    isolation_by("bubblewrap")
    home = sites.org("a", apps={})
    partner, channel = runner_for(sites, home), equip(home, tmp_path)
    script = "touch /tmp/waiting; until [ -e /tmp/release ]; do sleep 0.1; done; echo whole >>$PREFIX/state"
    channel.add("slow", post_link=script)
    seen = []

    def next_build():
        [mark] = eventually(
            lambda: [one for one in partner.dir.glob("work/conda-*/tmp/waiting") if one not in seen]
        )
        seen.append(mark)
        return mark.parent

    def submit():
        return home.lidc(
            "exec", "--detach", "--conda", "slow", "--", "cat", "/job/conda/state"
        ).stdout.strip()

    first, _, second = submit(), next_build(), submit()
    eventually(lambda: "another job is installing" in home.json("status", second)["reason"])
    home.lidc("cancel", first)
    next_build()
    partner.stop(kill=True)
    partner.start()
    (next_build() / "release").touch()
    assert (home.json("wait", second)["attempts"], home.lidc("logs", second).stdout) == (1, "whole\n")
    eventually(lambda: not list(partner.dir.glob("work/conda-*")))
    assert len(prefixes(partner)) == 1


def slurm_cluster(sites, image=None):
    isolation_by("bubblewrap")
    hpc = sites.org("hpc", "--backend", "slurm", apps={}, start=False)
    hpc.configure("slurm", f'poll = "1s"\napptainer = {"true" if image else "false"}')
    return started_with_commands(hpc, image)


def kubernetes_cluster(sites, space):
    """Its image has Python, and not py-rattler."""
    k8s = sites.org("k8s", "--backend", "kubernetes", apps={}, start=False)
    k8s.configure("kubernetes", f'kubeconfig = "{space.cluster.kubeconfig}"\nnamespace = "{space.name}"')
    k8s.configure("kubernetes", 'pull_policy = "Never"')
    k8s.configure("folders", f'work = "{space.lake}"')
    return started_with_commands(k8s, space.cluster.load("localhost/python:3", images.python))


def started_with_commands(site, image):
    site.lidc("apps", "add", "command", "--yes")
    with open(site.dir / "apps/command.toml", "a") as app:
        app.write(f'[site]\nimage = "{image}"\n' if image else "")
    return site.start()


@on_slurm
@pytest.mark.parametrize("in_apptainer", [False, pytest.param(True, marks=pytest.mark.long)])
def test_it_is_built_and_used_on_slurm(slurm, sites, tmp_path, in_apptainer):
    image = need_program("apptainer") and images.python(tmp_path / "image") if in_apptainer else None
    equip(hpc := slurm_cluster(sites, image), tmp_path)
    brings_its_software(hpc)
    assert builds(hpc) == 1


@pytest.mark.long
@on_kubernetes
def test_it_is_built_in_the_clusters_image_and_used_in_hers_on_kubernetes(space, sites, tmp_path):
    equip(k8s := kubernetes_cluster(sites, space), tmp_path)
    brings_its_software(k8s, "--image", BUSYBOX)
    assert builds(k8s) == 1
    eventually(lambda: not space.items("jobs"))


COUNT = """\
#!/usr/bin/env python
import sys, numpy, humanize
open("n.txt", "w").write(f"{sys.prefix} {numpy.linalg.det(numpy.eye(2) * int(sys.argv[2])):.0f} {humanize.ordinal(2)}")
"""


@pytest.fixture(scope="module")
def real_project(tmp_path_factory):
    """The manual's environment, solved and downloaded before a test enters a network with no route out."""
    with Sites(folder := tmp_path_factory.mktemp("numpy")) as sites:
        user = sites.folder("user")
        user.env |= (settings := {"XDG_CACHE_HOME": str(folder / "cache"), "CONDARC": "/none"})
        (folder / "environment.yml").write_text(blocks("commands", "yaml")[0])
        user.lidc("conda", "lock", "environment.yml")
    (folder / "reads.fq").touch()
    (folder / "count.py").write_text(COUNT)
    (folder / "count.py").chmod(0o755)
    return folder, settings


def runs_numpy(user, real_project):
    folder, settings = real_project
    user.env |= settings
    for name in ("environment.yml", "reads.fq", "count.py"):
        shutil.copy(folder / name, user.cwd)
    [example] = [block for block in blocks("commands", "sh") if "--conda environment.yml" in block]
    shell(user, example)
    assert (user.cwd / "k=13/n.txt").read_text() == "/job/conda 169 2nd"
    assert "# pip humanize @ " in (user.cwd / "k=13" / LOCK).read_text()


@pytest.mark.long
def test_python_and_numpy_from_conda_forge_run_at_a_partner_with_no_route_out(real_project, in_lab, sites):
    isolation_by("bubblewrap")
    assert sh("ip", "route", "show", "default") == ""
    partner = runner_for(sites, home := sites.org("uni-a", apps={}))
    runs_numpy(home, real_project)
    assert builds(partner) == 1


@pytest.mark.long
@on_slurm
def test_so_they_do_on_slurm(real_project, slurm, sites):
    runs_numpy(slurm_cluster(sites), real_project)


@pytest.mark.long
@on_kubernetes
def test_so_they_do_on_kubernetes(real_project, space, sites):
    runs_numpy(kubernetes_cluster(sites, space), real_project)
