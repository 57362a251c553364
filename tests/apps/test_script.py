"""How the `script` and `container` apps run a file that names no interpreter."""

import subprocess

import pytest

from lidc_agent.apps.catalog import shipped
from lidc_agent.apps.definition import read_app
from tests.requirements import need_program

LOOP = "for i in {11..15..2}; do echo $i; done\n"


@pytest.fixture(params=["script", "container"])
def run(request, tmp_path):
    [app] = [read_app(path) for path in shipped() if path.stem == request.param]
    for name in ("sh", "grep", "awk"):
        (tmp_path / name).symlink_to(need_program("busybox"))

    def run_text(text, has_bash):
        (tmp_path / "c.sh").write_bytes(text.encode())
        env = {"PATH": "/usr/bin:/bin" if has_bash else str(tmp_path)}
        command = [*app.command[:4], "c.sh"]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run_text


@pytest.mark.parametrize("start", ["", "\n#!/bin/bash\n", "\ufeff\n#!/bin/bash\n", " #!/bin/bash\n", "#!\n"])
def test_bash_runs_it(run, start):
    assert run(start + LOOP, has_bash=True).stdout == "11\n13\n15\n"


def test_windows_line_endings_are_refused(run):
    assert "dos2unix" in run("\r\n#!/bin/bash\r\necho >out\r\n", has_bash=True).stderr


@pytest.mark.parametrize(
    "text",
    [
        LOOP,
        "\n#!/bin/bash\necho",
        "echo 'a' $# x.{fa,fq}",
        "if [[ a < b ]]; then :; fi",
        "((n++))",
        "true &>log",
        "echo $RANDOM",
        "echo ${1/a/b}",
        "echo ${1:0:2}",
        "sort -t $'\\t'",
        "names=(a b)",
        "true; source settings",
        "echo -e 'a\\tb'",
    ],
)
def test_without_bash_what_only_bash_has_is_refused(run, text):
    done = run(text, has_bash=False)
    assert (done.returncode, done.stdout, "begin it with #!/bin/sh" in done.stderr) == (127, "", True)


def test_without_bash_a_portable_script_runs(run):
    text = """# Not {1..3}.
echo "${x:-a}" $((1 + 2)) ${0##*/} $# | awk '{n+=$2;print$1,n,$3,$4}' # Nor [[ this ]].
"""
    assert run(text, has_bash=False).stdout == "a 3 c.sh 0\n"
    assert run("#!/bin/sh\necho {1..2}", has_bash=False).returncode == 0
