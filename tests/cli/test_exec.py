"""`lidc exec` at a partner, compared with the same command in the user's own folder."""

import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from lidc_agent.cli.streams import Replay
from lidc_agent.matching.ads import Description
from lidc_agent.matching.hours import cluster_time
from lidc_agent.matching.match import Objection, match
from lidc_agent.protocol.request import Request
from tests.backends.benches import on_kubernetes, on_slurm
from tests.docs.pages import blocks, shell
from tests.isolation import isolation_by
from tests.lab import images
from tests.lab.clusters import BUSYBOX
from tests.matching.scenes import RUNNER, Pair, job
from tests.processes import Sites, eventually, unpack_genomes
from tests.requirements import need_program
from tests.web.api import Api

on_one_pair = pytest.mark.xdist_group("exec")
SCRIPT = """\
#!/bin/sh
set -e
for word; do echo "[$word]"; done >args.txt
mkdir -p res empty
cat data/a.csv ../ref/x.fa >res/both
echo index >data/a.csv.idx
echo more >>data/b.csv
data/tool >"res/$NAME"
"""
ARGUMENTS = "", "$(id)", "-x", "a  b", "{k}", "*", "two\nlines"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    isolation_by("bubblewrap")
    with Sites(tmp_path_factory.mktemp("exec")) as sites:
        home, lab = sites.org("uni-a", apps={}), sites.org("lab-b", apps={})
        sites.connect(home, lab)
        refusal = home.lidc("exec", "--", "true", status=1).stderr.splitlines()[-2:]
        assert refusal == ["    lidc apps add command", "    lidc allow uni-a --add-app command"]
        lab.lidc("apps", "add", "command", "--yes")
        eventually(lambda: "do not name it" in home.lidc("exec", "--", "true", status=1).stderr)
        shell(lab, blocks("commands", "sh")[-1])
        eventually(lambda: home.lidc("exec", "--", "true", status=None).returncode == 0)
        yield home, lab


@pytest.fixture
def home(pair, tmp_path):
    pair[0].cwd = tmp_path / "project"
    pair[0].cwd.mkdir()
    return pair[0]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755 if text.startswith("#!") else 0o644)


def contents(folder):
    paths = (path for path in folder.rglob("*") if not path.name.startswith(".lidc-"))
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in paths}


def behaves_as_in_her_folder(home, root, *options):
    tool = "#!/bin/sh\necho ran\n"
    files = {
        "run.sh": SCRIPT,
        "data/a.csv": "a\n",
        "data/b.csv": "b\n",
        "data/tool": tool,
        "../ref/x.fa": ">x\n",
    }
    for place in ("local", "remote"):
        (root / place / "project").mkdir(parents=True)
        write(root / place / "project", files)
    subprocess.run(["./run.sh", *ARGUMENTS], cwd=root / "local/project", env={"NAME": "n 1"}, check=True)
    home.cwd = root / "remote/project"
    words = (
        "exec",
        "--input",
        "data",
        "--input",
        "../ref/x.fa",
        "--env",
        "NAME=n 1",
        "--mem",
        "128MiB",
        *options,
    )
    told = home.lidc(*words, "--overwrite", "--", "./run.sh", *ARGUMENTS).stderr
    assert contents(root / "remote") == contents(root / "local")
    assert told.endswith("fetched args.txt, data/a.csv.idx, data/b.csv, res/both, res/n 1, empty\n")


@on_one_pair
def test_a_command_behaves_as_in_its_users_folder(home, tmp_path):
    behaves_as_in_her_folder(home, tmp_path)


@on_slurm
@pytest.mark.parametrize("in_apptainer", [False, True])
def test_so_it_does_on_slurm(slurm, sites, tmp_path, in_apptainer):
    hpc = sites.org("hpc", "--backend", "slurm", apps={}, start=False)
    hpc.configure("slurm", f'poll = "1s"\napptainer = {str(in_apptainer).lower()}')
    hpc.lidc("apps", "add", "command", "--yes")
    if in_apptainer:
        need_program("apptainer")
        with open(hpc.dir / "apps/command.toml", "a") as app:
            app.write(f'[site]\nimage = "{images.busybox(tmp_path / "image")}"\n')
    behaves_as_in_her_folder(hpc.start(), tmp_path)


@on_kubernetes
def test_so_it_does_in_her_image_on_kubernetes(space, sites, tmp_path):
    k8s = sites.org("k8s", "--backend", "kubernetes", apps={}, start=False)
    cluster = f'kubeconfig = "{space.cluster.kubeconfig}"\nnamespace = "{space.name}"\npull_policy = "Never"'
    k8s.configure("kubernetes", cluster)
    k8s.configure("folders", f'work = "{space.lake}"')
    k8s.lidc("apps", "add", "command", "--yes")
    behaves_as_in_her_folder(k8s.start(), tmp_path, "--image", BUSYBOX)


@on_one_pair
def test_a_failure_gives_the_programs_status_and_leaves_earlier_results(home):
    home.lidc("exec", "--shell", "echo 1 >first")
    assert "bash exited with status 3" in home.lidc("exec", "--shell", "(exit 3) | cat", status=1).stderr
    assert "status 127; a program was not found" in home.lidc("exec", "--", "no-such", status=1).stderr
    assert (
        "cannot run a container image"
        in home.lidc("exec", "--image", "alpine", "--", "true", status=1).stderr
    )
    assert (home.cwd / "first").read_text() == "1\n"
    assert {one["attempts"] for one in home.json("jobs")} == {1}


@on_one_pair
def test_status_shows_the_command_as_it_was_typed(home):
    (home.cwd / "my reads").write_text("ACGT")
    for words, typed in (
        (("--", "wc", "my reads"), "wc 'my reads'"),
        (("--shell", "wc my*|cat"), "wc my*|cat"),
    ):
        job = home.lidc("exec", "--detach", "--name", "n", "--input", "my reads", *words).stdout.strip()
        shown = dict(line.split(None, 1) for line in home.lidc("wait", job).stdout.splitlines())
        assert (shown["command"], shown["name"], home.json("status", job)["command"]) == (typed, "n", typed)
        assert shown["input"].startswith("my reads=lake:uni-a/")


@on_one_pair
def test_a_command_finds_her_folders_and_not_those_that_it_made_last_time(home):
    (home.cwd / "res").mkdir()
    for text in "12":
        home.lidc("exec", "--shell", f"mkdir made; echo {text} | tee res/a >made/b")
        assert [(home.cwd / name).read_text() for name in ("res/a", "made/b")] == [f"{text}\n"] * 2
    assert "Add --input res/a" in home.lidc("exec", "--shell", "echo 3 >>res/a", status=2).stderr
    sweep = "exec", "--sweep", "k=1", "--shell", "mkdir {sample}; echo {k} >{sample}/c"
    assert home.json(*sweep)["id"] == home.json(*sweep)["id"]


@on_one_pair
def test_data_on_stdin_is_refused_since_the_job_would_not_get_it(home):
    write(home.cwd, {"lines": "a\nb\n"})
    for script in ("lidc exec -- wc <lines", "cat lines | lidc exec -- wc"):
        assert "a job gets no stdin" in shell(home, f"! {script} 2>&1")
    assert shell(home, "while read x; do lidc exec -- echo $x; done <lines") == "a\nb\n"


def test_her_own_files_and_secrets_are_safe(home):
    write(home.cwd, {"mine": "mine", "keys/id_rsa": "secret"})
    assert (
        "was not submitted" in home.lidc("exec", "--output", "mine", "--", "touch", "mine", status=1).stderr
    )
    assert (
        "nothing was written"
        in home.lidc("exec", "--input", "mine", "--shell", "echo x >>mine", status=1).stderr
    )
    assert "id_rsa" in home.lidc("exec", "--input", "keys", "--", "true", status=1).stderr
    assert (home.cwd / "mine").read_text() == "mine"


def test_a_policy_tells_an_image_or_an_environment_from_a_plain_command(tmp_path):
    rule = blocks("commands", "toml")[0] + '[[accept.require]]\nexpr = "!TARGET.RequestConda"'
    terms = Pair(tmp_path, rule)

    def takes(**params):
        request = Request("command", params={key: (value,) for key, value in params.items()})
        seen = Description(RUNNER, terms.terms, (), cluster_time(0, 0), 1, features=request.features)
        return not isinstance(match(replace(job(), request=request), seen, terms.send), Objection)

    found = takes(), takes(image="registry.lab-b.example/x"), takes(IMAGE="alpine"), takes(conda="lake:a/env")
    assert found == (True, True, False, False)


@on_one_pair
def test_http_runs_a_command(home):
    api = Api.of(home)
    api.ask("PUT", "/ndn/k8s/data/uni-a/greeting", b"hello")
    params = {"arg": ["sh", "-c", "cat in/x >out"], "input": ["lake:uni-a/greeting"], "at": ["in/x"]}
    [output] = api.wait(api.submit("app=command", {"params": params}).json["id"])["outputs"]
    assert api.get(output).content == b"hello"


@on_one_pair
def test_the_manuals_examples_give_what_local_runs_do(home):
    for program in ("bowtie2", "samtools"):
        need_program(program)
    unpack_genomes(folder := home.cwd)
    reads = "/usr/share/doc/bowtie2/examples/reads"
    count = "#!/usr/bin/env python3\nimport sys\n"
    count += "open('n.txt', 'w').write(str(len(open(sys.argv[3]).read()) % int(sys.argv[2])))"
    analyse = "#!/bin/sh\nmkdir -p res && sort $1 >res/sorted\n"
    sheet = "sample,r1,r2\nliver,r/a_1.fq,r/a_2.fq\nit's; $(id),r/b_1.fq,r/b_2.fq\n"
    write(folder, {"count.py": count, "analyse.py": analyse, "data/a.csv": "b\na\n", "samples.csv": sheet})
    shell(
        home,
        f"mkdir r index; bowtie2-build -q lambda.fa index/ecoli; for m in 1 2; do zcat {reads}/reads_$m.fq.gz >all;"
        "sed -n 1,400p all >r/a_$m.fq; sed -n 401,800p all >r/b_$m.fq; done; cp r/a_1.fq reads.fq",
    )
    first, many, *_ = blocks("commands", "sh")
    shell(home, first + many)
    subprocess.run(
        [sys.executable, "-c", blocks("commands", "python")[0]], cwd=folder, env=home.env, check=True
    )

    assert (folder / "res/sorted").read_text() == (folder / "again/res/sorted").read_text() == "a\nb\n"
    assert (folder / "k=13/n.txt").read_text() == str(len((folder / "reads.fq").read_text()) % 13)
    shutil.copy(folder / "it's; $(id)/it's; $(id).bam", folder / "remote.bam")
    local = "bowtie2 --quiet -x index/ecoli -1 r/b_1.fq -2 r/b_2.fq | samtools sort | samtools view"
    assert shell(home, "samtools view remote.bam | sort") == shell(home, f"{local} | sort") != ""


@on_one_pair
def test_what_is_written_beside_an_input_from_another_folder_comes_back(home):
    write(home.cwd, {"../ref/x.fa": ">x\n", "index.sh": "#!/bin/sh\necho index >$1.fai\n"})
    home.lidc("exec", "--input", "../ref/x.fa", "--", "./index.sh", "../ref/x.fa")
    [made] = (path for path in (home.cwd / "lidc-outside").rglob("*") if path.is_file())
    assert made == home.cwd / f"lidc-outside{home.cwd.parent}/ref/x.fa.fai"
    assert made.read_text() == "index\n"


@on_one_pair
def test_stdout_and_stderr_come_apart_and_commands_chain_by_sample(home):
    done = home.lidc("exec", "--shell", "echo out; echo err >&2")
    assert done.stdout == "out\n"
    assert "\nerr\n" in done.stderr
    first = home.lidc(
        "exec", "--detach", "--sweep", "k=1,2", "--shell", "echo {k} > {sample}.txt"
    ).stdout.strip()
    each = f"n=job:{first}/*/{{sample}}.txt"
    second = home.lidc("exec", "--detach", "--each", each, "--input", "{n}", "--shell", "cat {n} {n} > twice")
    merged = home.lidc("exec", "--input", f"job:{second.stdout.strip()}/*/twice", "--shell", "grep . */twice")
    assert merged.stdout == "k=1/twice:1\nk=1/twice:1\nk=2/twice:2\nk=2/twice:2\n"


@pytest.mark.parametrize(
    ("again", "passed", "is_exact"),
    [((b"a", b"bcd"), b"abcd", True), ((b"aXcd", b"e"), b"abc", False), ((b"ab",), b"abc", False)],
)
def test_a_second_attempts_stdout_is_passed_on_only_as_far_as_it_continues_the_first(again, passed, is_exact):
    replay = Replay()
    first = replay.new_part(b"abc")
    replay.begin_again()
    assert (first + b"".join(map(replay.new_part, again)), replay.is_exact) == (passed, is_exact)
