"""Stock Snakemake with `--executor lidc`, compared with its own local runs."""

import shutil
import signal
from pathlib import Path

import pytest
from snakemake.common import tests as shipped

from lidc_agent import Client
from tests.conda.channel import with_greet
from tests.docs.pages import blocks
from tests.processes import eventually
from tests.workflows.projects import THROUGH_LIDC, Project, home_with_partners

pytestmark = pytest.mark.xdist_group("snakemake")
UNTIDY = {
    "config.yaml": "samples: [a, b c]\ngreeting: hello\ntable: extra/table.txt\n",
    "data/a.txt": "one\ntwo\n",
    "data/b c.txt": "three\n",
    "data/a.txt.fai": "an index that no rule declares\n",
    "extra/table.txt": "from a parameter\n",
    "store/kept": "kept\n",
    "store/dropped": "dropped\n",
    "history.txt": "mine\n",
    "tools/shout": "#!/bin/sh\ntr a-z A-Z\n",
    "scripts/count.sh": 'wc -l <"${snakemake_input[0]}" >"${snakemake_output[0]}"\n',
    "rules/split.smk": """
        checkpoint split:
            input: "data/a.txt"
            output: directory("parts")
            shell: "mkdir -p {output}/empty; split -l 1 {input} {output}/p; cat {input}.fai >{output}/index"

        def parts(wildcards):
            folder = checkpoints.split.get().output[0]
            return expand("counts/{part}.n", part=sorted(glob_wildcards(folder + "/p{part}").part))

        rule count:
            input: "parts/p{part}"
            output: "counts/{part}.n"
            script: "../scripts/count.sh"
        """,
    "Snakefile": r"""
        configfile: "config.yaml"
        shell.prefix("set -eu; export MARK=prefix; ")
        WORD = "global"
        os.makedirs("scratch", exist_ok=True)

        rule all:
            input: "out/all.txt", "out/[1]*.txt", "out/done", "out/piped", "out/link", "out/looked"

        include: "rules/split.smk"

        rule shout:
            input: "data/{sample}.txt"
            output: temp("tmp/{sample}.up")
            log: "logs/{sample}.log"
            params: table=config["table"]
            threads: 2
            resources: mem_mb=200, disk_mb=300, runtime=5
            shell:
                "tools/shout <{input:q} | cat - {params.table} >{output:q}; echo $MARK {WORD} $OMP_NUM_THREADS >{log:q}"
                "; echo shouted >>history.txt"

        rule gather:
            input: expand("tmp/{sample}.up", sample=config["samples"]), parts
            output: protected("out/all.txt"), touch("out/done")
            shell: "cat {input:q} >{output[0]}; echo {config[greeting]} >{output[0]}.side"

        rule first:
            output: temp("tmp/first")
            group: "pair"
            shell: "echo to the terminal; echo first >{output}"

        rule second:
            input: "tmp/first"
            output: "out/[1]*.txt"
            group: "pair"
            shell: "cp {input} {output:q}"

        rule source:
            output: pipe("tmp/pipe")
            shell: "seq 3 >{output}"

        rule sink:
            input: "tmp/pipe"
            output: "out/piped"
            shell: "tac <{input} >{output}"

        rule link:
            input: "out/all.txt"
            output: "out/link"
            shell: "ln -s $PWD/{input}.si$(echo de) {output}"

        rule renew:
            input: "out/piped"
            output: update(directory("store")), touch(directory("marks"))
            shell: "echo new >{output[0]}/new; rm {output[0]}/dropped"

        rule look:
            input: "store", "marks", "rules/../data/a.txt", "out/[1]*.txt"
            output: "out/looked"
            shell: "ls {input[0]} {input[1]} data >scratch/list; cat scratch/list {input[2]} {input[3]:q} >{output}"
                "; cd rules; cat ../extra/table.txt >>../{output}"
        """,
}
PYTHON = {
    "config.yaml": "scale: 3\nweights: weights.txt\n",
    "weights.txt": "2\n",
    "data/a.txt": "1\n",
    "data/b.txt": "2\n",
    "workflow/scripts/local_module.py": "def double(value):\n    return 2 * value\n",
    "workflow/scripts/scale.py": """
        import sys
        import msgspec
        from local_module import double

        weight = int(open(snakemake.config["weights"]).read())
        value = double(int(open(snakemake.input.number).read())) * snakemake.params.scale * weight
        found = [value, snakemake.wildcards.sample, msgspec.__version__, sys.version_info[:2]]
        open(snakemake.output[0], "wb").write(msgspec.json.encode(found))
        """,
    "workflow/scripts/plain.py": "import msgspec\nprint(msgspec.__version__)\n",
    "workflow/Snakefile": """
        import msgspec
        configfile: "config.yaml"
        SAMPLES = sorted(glob_wildcards("data/{sample}.txt").sample)
        ONLY_IN_BRACES = "braces"

        def described(path):
            return f"{len(SAMPLES)} {msgspec.json.decode(open(path).read())}"

        rule gather:
            input: expand("scaled/{sample}.json", sample=SAMPLES), "plain.txt"
            output: "all.txt"
            run:
                with open(output[0], "w") as file:
                    for path in expand(rules.scale.output[0], sample=SAMPLES):
                        print(described(path), config["scale"], os.path.basename(workflow.basedir), file=file)
                shell("echo {ONLY_IN_BRACES} {threads} | cat - {input[2]} >>{output}")

        rule scale:
            input: number="data/{sample}.txt"
            output: "scaled/{sample}.json"
            params: scale=config["scale"]
            script: "scripts/scale.py"

        rule plain:
            output: "plain.txt"
            shell: "python {workflow.basedir}/scripts/plain.py >{output}"
        """,
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with home_with_partners(tmp_path_factory.mktemp("snakemake"), "lab-b", "lab-c") as home:
        yield home


@pytest.fixture
def project(home, tmp_path):
    return Project(tmp_path / tmp_path.name, home)


def local_result(project, *words):
    copy = Project(project.folder.with_name("local"), project.home)
    shutil.copytree(project.folder, copy.folder)
    copy.snakemake("--cores", "4", *words)
    return copy.files()


def sources_of(job):
    return dict(zip(job.params["at"], job.params["input"], strict=True))


def test_an_untidy_workflow_gives_what_a_local_run_does_and_then_runs_only_what_has_changed(project):
    project.write(UNTIDY)
    expected = local_result(project)
    assert "to the terminal" in project.run()
    assert project.files() == expected
    assert (project.folder / "parts/empty").is_dir()

    jobs = {job.name: job for job in project.jobs()}
    assert len(jobs) == 11 and "group pair: second" in jobs
    shout = jobs["shout sample=b c"]
    assert (shout.cpu, shout.memory_mib, shout.disk_mib, shout.runtime_s) == (2, 191, 287, 300)
    assert sources_of(jobs["gather"])["tmp/b c.up"] == shout.output("tmp/b c.up")
    assert sources_of(jobs["count part=aa"])["parts/paa"] == jobs["split"].output("parts/paa")

    assert "Nothing to be done" in project.run()
    (project.folder / "out/all.txt").chmod(0o644)
    project.write({"data/b c.txt": "four\n"})
    project.run()
    again = {job.name: job for job in project.jobs() if job.id not in {old.id for old in jobs.values()}}
    # The temporary file of the other sample is gone, so a local run makes that again too.
    assert again.keys() == {"shout sample=a", "shout sample=b c", "gather", "link"}
    assert sources_of(again["gather"])["counts/aa.n"] == jobs["count part=aa"].output("counts/aa.n")
    assert "FOUR" in project.text("out/all.txt")


def test_each_step_that_fails_or_is_refused_says_why(project):
    snakefile = """
        rule all:
            input: "broken", "lazy", "leaky", "meddling", "open", "spoiling", "moody"
        rule broken:
            output: "broken"
            log: "logs/broken.log"
            shell: "echo half >{output}; echo in the $((1 + 1))nd log >{log}; echo on $((1 + 2))rd stream >&2; exit 3"
        rule lazy:
            output: "lazy"
            shell: "true"
        rule leaky:
            output: "leaky"
            shell: "cat .env >{output}"
        rule meddling:
            output: "meddling"
            shell: "echo more >notes.txt; touch {output}"
        rule guarded:
            output: protected("guarded")
            shell: "echo whole >{output}"
        rule spoiling:
            input: "guarded"
            output: "spoiling"
            shell: "rm -f {input}; echo spoilt >{input}; touch {output}"
        os.environ["MOOD"] = "good"
        rule moody:
            output: "moody"
            shell: "echo ${{MOOD:-none}} >{output}"
        NOTES = open("notes.txt")
        rule with_open_file:
            output: "open"
            run: print(NOTES.read())
        """
    project.write({"Snakefile": snakefile, ".env": "TOKEN=x\n", "notes.txt": "mine\n"})
    printed = project.run("--keep-going", status=1)
    for part in (
        "in the 2nd log",
        "on 3rd stream",
        "did not write lazy",
        "lidc_exclude='.env'",
        "it changed notes.txt",
        "guarded, which is write-protected",
        "--envvars MOOD",
        "cannot be sent (an open file)",
    ):
        assert part in printed
    assert project.text("logs/broken.log") == "in the 2nd log\n"
    assert project.text("notes.txt") == "mine\n"
    assert not (project.folder / "broken").exists()
    assert {job.name for job in project.jobs()} == {"broken", "lazy", "meddling", "guarded", "spoiling"}


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGHUP])
def test_ctrl_c_or_closing_the_terminal_cancels_the_jobs_that_run_and_those_that_wait(project, sent):
    snakefile = """
        rule all:
            input: "slow", "never"
        rule slow:
            output: "slow"
            shell: "sleep 600"
        rule never:
            output: "never"
            resources: lidc_require='TARGET.Org == "nobody"', gpu=1
            shell: "true"
        """
    project.write({"Snakefile": snakefile})
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, Snakemake would ignore it too.
    started = project.start(*THROUGH_LIDC)
    signal.signal(signal.SIGHUP, inherited)
    with started as process:
        try:
            eventually(lambda: sorted(job.state for job in project.jobs()) == ["Pending", "Running"])
            process.send_signal(sent)
            process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode
    assert {(job.name, job.state, job.gpu) for job in project.jobs()} == {
        ("slow", "Cancelled", 0),
        ("never", "Cancelled", 1),
    }


def test_the_manuals_example_runs_and_only_its_first_steps_are_chosen_by_the_ilp_solver(project):
    counting = """
import pulp
solve = pulp.LpProblem.solve
pulp.LpProblem.solve = lambda *given, **named: print("solving") or solve(*given, **named)
"""
    project.write({"Snakefile": blocks("snakemake", "python")[0] + counting})
    printed = project.snakemake(*blocks("snakemake", "sh")[0].splitlines()[-1].split()[1:])
    assert printed.count("solving") <= 1
    assert project.text("total.txt").split() == ["10", "20", "30"]


@pytest.mark.long
def test_python_steps_get_the_same_python_modules_and_values_as_here(project):
    project.write(PYTHON)
    expected = local_result(project)
    project.run()
    assert project.files() == expected
    assert len({job.params["conda"] for job in project.jobs()}) == 1


@pytest.mark.long
def test_conda_environments_travel_and_a_changed_one_runs_its_steps_again(project, tmp_path):
    project.env |= {"CONDA_CHANNELS": with_greet(tmp_path / "channel").url, "CONDARC": "/none"}
    snakefile = """
        rule copy:
            input: "greeting"
            output: "copy"
            group: "mixed"
            shell: "cp {input} {output}; ! command -v greet"
        rule greet:
            output: "greeting"
            conda: "envs/greet.yaml"
            group: "mixed"
            shell: "greet >{output}"
        """
    environment = "dependencies: [greet]\nvariables: {PLACE: %s}\n"
    project.write({"Snakefile": snakefile, "envs/greet.yaml": environment % "near"})
    assert "add --sdm conda" in project.run(status=1)
    project.run("--sdm", "conda")
    assert project.text("copy").endswith("near\n")
    assert "Nothing to be done" in project.run("--sdm", "conda")
    project.write({"envs/greet.yaml": environment % "far"})
    project.run("--sdm", "conda")
    assert project.text("copy").endswith("far\n")


@pytest.mark.long
def test_the_next_step_goes_to_the_cluster_that_has_its_input(project):
    snakefile = """
        rule all:
            input: "lab-b.sum", "lab-c.sum"
        rule make:
            output: temp("{org}.bin")
            resources: lidc_require=lambda wildcards: f'TARGET.Org == "{wildcards.org}"'
            shell: "head -c 2M /dev/urandom >{output}"
        rule read:
            input: "{org}.bin"
            output: "{org}.sum"
            resources: lidc_require="true"
            shell: "cksum {input} >{output}"
        """
    project.write({"Snakefile": snakefile})
    project.run()
    assert {job.name: job.cluster for job in project.jobs()} == {
        f"{rule} org={org}": f"{org}/main" for rule in ("make", "read") for org in ("lab-b", "lab-c")
    }
    with Client(project.home.dir) as client:
        assert not [one for one in client.datasets("uploads/") if ".bin" in one.name]


@pytest.mark.long
def test_a_result_that_has_left_the_lake_or_was_edited_is_sent_from_here(project):
    snakefile = """
        rule both:
            input: "removed.txt", "edited.txt"
            output: "both"
            shell: "cat {input} >{output}"
        rule one:
            output: "{name}.txt"
            shell: "echo {wildcards.name} >{output}"
        """
    project.write({"Snakefile": snakefile})
    project.run("removed.txt", "edited.txt")
    [job] = [job for job in project.jobs() if job.name == "one name=removed"]
    with Client(project.home.dir) as client:
        client.remove(f"uni-a/jobs/{job.id}/1/out")
    project.write({"edited.txt": "by hand\n"})
    project.run()
    assert project.text("both") == "removed\nby hand\n"


@pytest.mark.long
def test_paths_outside_the_folder_long_commands_and_very_many_inputs(project, tmp_path):
    snakefile = f"""
        rule far:
            input: "../reference.txt", os.path.abspath("many.txt")
            output: "{tmp_path}/elsewhere/far.txt"
            log: "../logs/far.log"
            benchmark: repeat("times.tsv", 2)
            shell: "cat {{input}} >{{output}}; echo $LETTER >{{log}} #" + "long " * 2000
        rule many:
            input: expand("data/{{n}}", n=range(2100))
            output: os.path.abspath("many.txt")
            shell: "cat {{input}} | wc -l >{{output}} #" + "longer " * 20000
        """
    project.write({"Snakefile": snakefile, "../reference.txt": "reference\n"})
    project.write({f"data/{n}": f"{n}\n" for n in range(2100)})
    project.env["LETTER"] = "x"
    project.run("--envvars", "LETTER")
    assert (project.text("../elsewhere/far.txt"), project.text("../logs/far.log")) == (
        "reference\n2100\n",
        "x\n",
    )
    assert [len(line.split("\t")) for line in project.text("times.tsv").splitlines()] == [10, 10, 10]


@pytest.mark.long
def test_a_group_waits_for_its_service_and_removes_a_temporary_file_after_its_last_reader(project):
    snakefile = """
        rule last:
            input: "read"
            output: "last"
            group: "one"
            shell: "test ! -e served -a ! -e early; cp {input} {output}"
        rule read:
            input: "served", "early"
            output: "read"
            group: "one"
            shell: "cat {input} >{output}"
        rule serve:
            output: service("served")
            group: "one"
            shell: "sleep 1; echo served >ready; mv ready {output}; exec sleep 600"
        rule early:
            output: temp("early")
            group: "one"
            shell: "echo early >{output}"
        """
    project.write({"Snakefile": snakefile})
    project.run()
    assert project.files().keys() == {"Snakefile", "read", "last"}
    assert (project.text("last"), len(project.jobs())) == ("served\nearly\n", 1)


@pytest.mark.long
def test_snakemakes_own_default_sizes_are_no_limits_and_a_rules_are(project):
    snakefile = """
        rule sized:
            input: "unsized"
            output: "sized"
            resources: mem_mb=lambda wildcards: 200, disk_mb=lambda wildcards: 300
            shell: "touch {output}"
        rule unsized:
            output: "unsized"
            shell: "touch {output}"
        """
    project.write({"Snakefile": snakefile})
    project.run("--default-resources", "runtime=7", "--lidc-require", 'TARGET.Org == "lab-c"')
    jobs = {job.name: job for job in project.jobs()}
    assert {(job.runtime_s, job.cluster) for job in jobs.values()} == {(420, "lab-c/main")}
    assert (jobs["sized"].memory_mib, jobs["sized"].disk_mib, jobs["sized"].max_memory_mib) == (
        191,
        287,
        None,
    )
    assert not jobs["unsized"].disk_mib and jobs["unsized"].max_memory_mib == 16384


@pytest.mark.long
class TestWhatSnakemakeShipsForPlugins(shipped.TestWorkflowsLocalStorageBase):
    __test__ = True

    @pytest.fixture(autouse=True)
    def as_its_user(self, home, monkeypatch, tmp_path):
        monkeypatch.setenv("LIDC_DIR", str(home.dir))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.chdir(Path.cwd())  # Snakemake changes it.
        handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
        yield
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def get_executor(self):
        return "lidc"

    def get_executor_settings(self):
        return None

    def get_assume_shared_fs(self):
        return False
