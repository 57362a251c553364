"""What counts as a change of the software behind an app, on the real backends."""

import asyncio
import os
import shutil
import subprocess

import pytest

from lidc_agent.backends import software
from lidc_agent.backends.kubernetes import images
from lidc_agent.backends.kubernetes.objects import Image, Node, NodeStatus
from lidc_agent.backends.local.backend import LocalBackend
from lidc_agent.backends.wrapping import Wrapping
from tests.backends.jobs import SIZE, make_app
from tests.isolation import isolation_by
from tests.processes import eventually, unpack_genomes
from tests.requirements import need_program

ONE, TWO = (f"sha256:{digit * 64}" for digit in "12")


def script(path, text="echo 1", first_line="#!/bin/sh"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{first_line}\n{text}\n")
    path.chmod(0o755)
    return path


def identifier(folder, command, more="", **wrapping):
    backend, app = LocalBackend(SIZE, Wrapping(**wrapping)), make_app(folder / "app", command, more)
    return lambda: asyncio.run(backend.identify(app))


def assert_notices(identify, change):
    before = identify()
    assert before and identify() == before
    change()
    assert identify() not in (before, None)


@pytest.fixture
def tools(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.defpath}")
    return tmp_path


@pytest.mark.parametrize(
    ("command", "wrapper", "target"),
    [
        (["tool"], "", "bin/tool"),
        (["sh", "-c", 'cat "$1"|tool>out', "sh"], "", "bin/tool"),
        (["env", "X=1", "tool"], "", "bin/tool"),
        (["sh", "ROOT/my tools/tool"], "", "my tools/tool"),
        (["cat", "--from=ROOT/data/table"], "", "data/table"),
        (["cat", "ROOT/data/index"], "", "data/index.1.bt2"),
        (["wrapper"], 'exec tool "$@"', "bin/tool"),
        (["wrapper"], 'exec "$(dirname "$0")/../libexec/tool" "$@"', "libexec/tool"),
        (["wrapper"], 'V=2.1\nexec "ROOT/tool-${V}/run"', "tool-2.1/run"),
        (["wrapper"], "PATH=ROOT/other:$PATH exec tool", "other/tool"),
        (["wrapper"], 'exec "${TOOL:-ROOT/other/tool}"', "other/tool"),
        (["wrapper"], "java -jar ${0%/*}/tool.jar", "bin/tool.jar"),
        (["wrapper"], 'exec "$0-$(uname -m)"', "bin/wrapper-x86_64"),
        (["wrapper"], 'exec "$(locate_core)"', "libexec/core"),
        (["wrapper"], 'exec "$(locate_core)"', "libexec/suite/bin/core"),
        (["wrapper"], 'exec "$(locate_core)"', "share/wrapper-1.0/core"),
        (["wrapper"], 'exec "$(locate_core suite)"', "share/suite/core"),
        (["wrapper"], 'exec "$(locate_core)"', "conda-meta/suite-1.0.json"),
    ],
)
def test_a_replaced_file_is_noticed_though_its_size_and_time_are_kept(tools, command, wrapper, target):
    script(tools / "bin/wrapper", wrapper.replace("ROOT", str(tools)))
    path = script(tools / target)
    status = path.stat()

    def replace():
        script(path, "echo 2")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    assert_notices(identifier(tools, [word.replace("ROOT", str(tools)) for word in command]), replace)


def test_a_folder_that_a_variable_names_counts_unless_it_is_for_scratch_files(tools):
    script(tools / "bin/tool"), script(tools / "db/nt.nsq"), (tools / "scratch").mkdir()
    more = f'site.env = {{ BLASTDB = "/nowhere:{tools}/db", TOOL_TMPDIR = "{tools}/scratch" }}'
    identify = identifier(tools, ["tool"], more)
    assert_notices(identify, lambda: script(tools / "db/nt.nsq", "longer than before"))
    assert_notices(identify, (tools / "db/nt.01.nsq").touch)
    before = identify()
    for unrelated in ("scratch/part", "bin/other", "bin/tool.log"):
        script(tools / unrelated)
    assert identify() == before


def test_a_link_that_is_pointed_at_another_version_is_noticed(tools):
    script(tools / "v1/tool"), script(tools / "v2/tool", "echo 2")
    (tools / "bin").symlink_to("v1")
    assert_notices(
        identifier(tools, ["tool"]), lambda: ((tools / "bin").unlink(), (tools / "bin").symlink_to("v2"))
    )


def test_a_python_programs_modules_and_packages_count(tools):
    script(tools / "bin/python3")
    script(tools / "tool/main.py", "import os, helper", first_line="")
    script(tools / "tool/helper.py", "x = 1", first_line="")
    (packages := tools / "lib/python3.12/site-packages").mkdir(parents=True)
    identify = identifier(tools, ["python3", f"{tools}/tool/main.py"])
    assert_notices(identify, lambda: script(tools / "tool/helper.py", "x = 2", first_line=""))
    assert_notices(identify, (packages / "numpy-2.0.dist-info").mkdir)


def test_a_shared_library_counts(tools):
    listed = subprocess.check_output([need_program("ldd"), need_program("blastn")], text=True)
    [library] = [line.split()[2] for line in listed.splitlines() if "libz.so" in line]
    (tools / "lib").mkdir()
    copy = tools / "lib" / os.path.basename(shutil.copy(library, tools / "lib"))
    identify = identifier(tools, ["blastn"], f'site.env.LD_LIBRARY_PATH = "{tools}/lib"')
    assert_notices(identify, lambda: copy.write_bytes(copy.read_bytes() + b"\0"))


def test_a_log_that_the_program_writes_and_a_reinstall_of_the_same_bytes_do_not_count(tools):
    text = f'echo ran >>{tools}/runs; echo ran | tee -a "$(dirname "$0")/log" >>"$COUNT"'
    script(tools / "bin/tool", text)
    identify = identifier(tools, ["tool"], f'site.env.COUNT = "{tools}/count"')
    before = identify()
    subprocess.run(["tool"], env=os.environ | {"COUNT": f"{tools}/count"}, check=True)
    script(tools / "bin/tool", text)
    assert identify() == before is not None


@pytest.mark.parametrize("sandbox", [False, True])
def test_the_program_is_the_one_that_the_setup_lines_lead_to(tools, sandbox):
    isolation = isolation_by("bubblewrap" if sandbox else "none")
    seen = "/mnt/modules" if sandbox else f"{tools}/modules"
    script(tools / "modules/v1/tool")
    script(tools / "modules/load", f"export PATH=$(echo {seen}/v*):$PATH MODE=$(cat {seen}/mod?)")
    (tools / "modules/mode").write_text("slow")
    more = f'site.binds = ["{tools}/modules:{seen}"]'
    identify = identifier(tools, ["tool"], more, setup=(f". {seen}/load",), isolation=isolation)
    assert_notices(identify, lambda: script(tools / "modules/v1/tool", "echo 2"))
    assert_notices(identify, lambda: (tools / "modules/mode").write_text("fast"))
    assert (
        identifier(tools, ["tool"], more, setup=(f". {seen}/load", "true"), isolation=isolation)()
        != identify()
    )
    assert identifier(tools, ["tool"], more, setup=("false",), isolation=isolation)() is None


def test_what_cannot_be_found_or_has_no_end_is_unknown(tools, monkeypatch):
    assert identifier(tools, ["tool"])() is None
    for number in range(5):
        script(tools / f"bin/tool{number}", f"tool{number + 1}")
    monkeypatch.setattr(software, "MAX_FILES", 4)
    assert identifier(tools, ["tool0"])() is None


def test_under_apptainer_an_image_is_known_by_its_file_or_its_digest(tools):
    def identify(image):
        return identifier(tools, ["tool"], f'image = "{image}"', apptainer=True)

    (tools / "tool.sif").write_bytes(b"\0one")
    assert_notices(identify(tools / "tool.sif"), lambda: (tools / "tool.sif").write_bytes(b"\0two"))
    assert None is not identify(f"tool@{ONE}")() != identify(f"tool@{TWO}")()
    assert identify("tool:1.0")() is None


@pytest.mark.parametrize(
    ("image", "policy", "held", "expected"),
    [
        ("python:3", None, [ONE, ONE], ONE),
        ("docker.io/python:3", "Never", [ONE], ONE),
        ("python:3", None, [ONE, TWO], None),
        ("python:3", "Always", [ONE], None),
        ("python:4", None, [ONE], None),
        ("python", None, [ONE], None),
        ("python", "IfNotPresent", [ONE], ONE),
        (f"python@{TWO}", "Always", [], f"python@{TWO}"),
    ],
)
def test_on_kubernetes_a_tag_is_known_while_the_nodes_agree_and_do_not_pull(image, policy, held, expected):
    name = "docker.io/library/python"
    lists = [[Image([f"{name}@{digest}", f"{name}:3", f"{name}:latest"]), Image()] for digest in held]
    assert images.current(image, policy, [Node(status=NodeStatus(images=each)) for each in lists]) == expected


def test_an_upgrade_of_blastn_or_an_edit_of_site_misses_at_once_at_another_org(sites, tmp_path):
    expected, real = unpack_genomes(tmp_path), need_program("blastn")
    script(tmp_path / "bin/blastn", f'exec {real} "$@"')
    a, b = sites.org("a", apps={}), sites.org("b", start=False)
    b.env["PATH"] = f"{tmp_path}/bin:{b.env['PATH']}"
    sites.connect(a, b.start())
    eventually(lambda: a.json("apps"))

    def run(out):
        job = a.json("run", "BLAST", "query=lambda.fa", "reference=ecoli.fa", "--out", out)
        return job["cached"], (tmp_path / out / "hits.tsv").read_bytes() == expected

    assert [run("1"), run("2")] == [(False, True), (True, True)]
    script(tmp_path / "bin/blastn", f'exec {real} "$@" -evalue "${{LIMIT:-1e-300}}"')
    assert [run("3"), run("4")] == [(False, False), (True, False)]
    app = b.dir / "apps/BLAST.toml"
    app.write_text(app.read_text().replace("env = {", 'env = { LIMIT = "10",'))
    assert run("5") == (False, True)
