"""From what a user types to the parameters of her job."""

import os
import subprocess
from pathlib import Path

import pytest

from lidc_agent import LidcError
from lidc_agent.apps import user_command
from lidc_agent.client.commands import inputs
from lidc_agent.client.commands.command import Command
from lidc_agent.client.commands.placeholders import fill_script
from lidc_agent.client.commands.samples import command_samples, read_sweeps

HOSTILE = "a b'c\"d $(echo run) `echo run` * \\ ;#\n{k}"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name in ("here/data/a.csv", "here/data/b.csv", "here/run.sh", "here/notes", "ref/x.fa"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x")
    (tmp_path / "here/run.sh").chmod(0o755)
    monkeypatch.chdir(tmp_path / "here")


def params(*argv, sources=(), **more):
    return Command(argv, inputs=list(map(inputs.split, sources)), **more).params({}, print)


@pytest.mark.parametrize(
    ("script", "printed"),
    [
        ("printf '<%s>' {v}", "<@>"),
        ("printf '<%s>' x{v}.bam {V}", "<x@.bam><@>"),
        ("printf '<%s>' \"it's {v}\" 'a \"{v}\"'", '<it\'s @><a "@">'),
        ("printf '<%s>' \"$(printf %s {v})\" $'\\'{v}'", "<@><'@>"),
        ("# it's {v}\nprintf '<%s>' {v} # \"", "<@>"),
        ("cat <<END\nit's {v}\nEND\nprintf %s {v}", "it's @\n@"),
        ("cat <<<{v}; echo $(( {k} << 1 ))", "@\n6\n"),
        (
            "echo a b | awk '{print $2} {print {k}}'; v=own; echo ${v} {other} \\{v} {a,b}",
            "b\n3\nown {other} {v} a b\n",
        ),
    ],
)
def test_in_a_script_a_value_is_one_word_and_never_code(script, printed):
    filled, variables = fill_script(script, {"v": HOSTILE, "k": "3"})
    done = subprocess.run(["bash", "-ec", filled], env=os.environ | variables, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (printed.replace("@", HOSTILE), "")


@pytest.mark.parametrize("script", ["echo $(({v}))", "[[ {v} -gt 1 ]]", "cat <<'END'\n{v}\nEND"])
def test_a_value_that_could_not_stay_a_word_is_refused(script):
    with pytest.raises(LidcError):
        fill_script(script, {"v": "a[$(id)]"})


def test_inputs_are_at_the_paths_that_were_typed(tmp_path):
    sources = (
        "./data/",
        "data/a.csv",
        "../ref/x.fa",
        "in=data/*.csv",
        "g.fa=lake:uni-a/ecoli",
        "lake:uni-a/db@2",
    )
    found = params("./run.sh", sources=sources)
    assert found["at"] == ("data", f"{tmp_path}/ref/x.fa", "in/a.csv", "in/b.csv", "g.fa", "db", "run.sh")
    assert [(str(source), str(target)) for source, target in user_command.mounts(found)] == [
        (f"mounts{tmp_path}/ref", f"{tmp_path}/ref"),
        ("work", f"{tmp_path}/here"),
    ]
    assert "workdir" not in params("cat", "data/a.csv", sources=["."])


@pytest.mark.parametrize(
    "command",
    [
        {"argv": ["cat", "notes"]},
        {"argv": ["x", "--in=notes"]},
        {"shell": "true\nwc -l notes | cat"},
        {"argv": ["sh", "-ec", "true; cat notes"]},
        {"argv": ["x"], "env": {"FILE": "notes"}},
    ],
)
def test_a_local_file_that_is_named_and_not_sent_is_refused(command):
    with pytest.raises(LidcError, match="add --input notes"):
        Command(**command).params({}, print)
    for remedy in ({"inputs": [(None, "notes")]}, {"outputs": ["notes"]}, {"excluded": ["notes"]}):
        assert Command(**command, **remedy).params({}, print)["arg"]


@pytest.mark.parametrize(
    "word", ["data/a.csv,data/b.csv", "--in=x,data/b.csv", "@data/b.csv", "-Idata/b.csv"]
)
def test_so_is_one_that_is_a_part_of_a_word(word):
    with pytest.raises(LidcError, match=r"add --input data/b\.csv"):
        params("x", word, sources=["data/a.csv"])


@pytest.mark.parametrize("script", ["echo x >>notes", "sort <notes >sorted; mv sorted notes"])
def test_an_output_that_the_shell_reads_or_appends_to_must_be_an_input_too(script):
    with pytest.raises(LidcError, match="Add --input notes"):
        params(shell=script, outputs=["notes"])
    assert params(shell=script, outputs=["notes"], sources=["notes"])["at"] == ("notes",)
    assert "input" not in params(shell=f"echo >notes; {script}")


@pytest.mark.parametrize(
    ("script", "lost"),
    [
        ("cp notes ../copy", "../copy"),
        ("x --out=ROOT/ref/y.bam", "ROOT/ref/y.bam"),
        ("mkdir -p ROOT/new/deep", "ROOT/new/deep"),
        ("echo >../ref/x.fa", "../ref/x.fa"),
        ("echo >~/copy", "ROOT/copy"),
    ],
)
def test_a_command_that_would_write_where_nothing_comes_back_is_refused(tmp_path, monkeypatch, script, lost):
    monkeypatch.setenv("HOME", str(tmp_path))
    script, lost = (text.replace("ROOT", str(tmp_path)) for text in (script, lost))
    with pytest.raises(LidcError, match=f"seems to write {lost},"):
        params(shell=script, sources=["notes", "../ref"])
    assert params(shell=script, sources=["notes", "../ref"], excluded=[lost])["arg"]


def test_prefixes_patterns_scratch_files_and_an_images_folders_are_not_taken_for_lost_outputs(tmp_path):
    assert params(shell="x -x ../ref/x >/tmp/scratch; awk '/a/' ../ref/*.fa 2>/dev/null", sources=["../ref"])
    assert params("x", f"{tmp_path}/db/nt", sources=[f"{tmp_path}/db=lake:uni-a/db"])
    assert params("sed", "s/../../g")
    assert params("x", f"{tmp_path}/db/nt", image="blast")


def test_the_job_has_the_folders_that_the_command_writes_into():
    for name in ("res/deep", "logs", "other"):
        Path(name).mkdir(parents=True)
    found = params("x", "-o", "res/deep/a", "new/a", "data/c", outputs=["logs"], sources=["data"])
    assert found["folder"] == ("logs", "res/deep")


def test_programs_system_files_and_redirections_are_not_taken_for_inputs():
    assert "input" not in params("notes", ".", "/dev/null", "/etc/passwd", "")
    assert params(shell="X=1 ./run.sh >notes")["at"] == ("run.sh",)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"at": ("../x",)}, "cannot be at"),
        ({"at": ("/job/inputs/.job.sh",)}, "under /job"),
        ({"at": ("/",)}, "cannot be at"),
        ({"at": ("/a/../proc/x",)}, "cannot be at"),
        ({"at": ("/a",), "workdir": ("/a/b",)}, "holds the command's own folder"),
        ({"workdir": ("/proc",)}, "under /proc"),
        ({"at": ("x", "y")}, "a path for each"),
        ({"input": ("x", "x")}, "two inputs"),
        ({"output": ("../../keys",)}, "not inside"),
        ({"folder": ("../x",)}, "cannot be made"),
        ({"folder": ("/x",)}, "cannot be made"),
        ({"env": ("--",)}, "NAME=VALUE"),
    ],
)
def test_a_runner_refuses_paths_that_lead_out_of_the_job(values, words):
    with pytest.raises(LidcError, match=words):
        user_command.check({"arg": ("true",), "input": ("x",)} | values)


def test_a_sheet_and_sweeps_give_every_combination():
    Path("data/s.csv").write_text("My samples\r\n\r\nSample;Table;cpu\r\nliver;a.csv;2\r\nlung;b.csv;4\r\n")
    command = Command(["x", "{table}", "-p{cpu}", "{k}", "{sample}.out"], inputs=[(None, "{table}")])
    samples = command_samples(command, ["data/s.csv"], (), read_sweeps(["k=1, a/b"]), print)
    assert [(one.name, one.params["arg"][1:], one.settings) for one in samples[1:3]] == [
        ("liver_k=a_b", ("data/a.csv", "-p2", "a/b", "liver.out"), {"cpu": "2"}),
        ("lung_k=1", ("data/b.csv", "-p4", "1", "lung.out"), {"cpu": "4"}),
    ]


@pytest.mark.parametrize(
    ("sheet", "sweep", "words"),
    [
        ("sample,k\na,1\nb,\n", [], "line 3 .b.: it has no value for {k}"),
        ("", ["k=1,1"], "is also that of"),
        ("", ["k=1,,2"], "empty value"),
        ("", ["k=1", "j=1,2"], "write {j}"),
    ],
)
def test_mistakes_in_a_sheet_or_a_sweep_are_refused(sheet, sweep, words):
    Path("s.csv").write_text(sheet)
    with pytest.raises(LidcError, match=words):
        command_samples(Command(["echo", "{k}"]), ["s.csv"] if sheet else [], (), read_sweeps(sweep), print)


def test_a_column_that_is_empty_in_every_row_is_refused_too():
    Path("s.csv").write_text("sample,k,note\na,1,\nb,2,\n")
    with pytest.raises(LidcError, match=r"it has no value for \{note\}"):
        command_samples(Command(["echo", "{k}", "{note}"]), ["s.csv"], (), {}, print)
