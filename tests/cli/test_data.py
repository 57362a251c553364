"""The lake and sample sheets from the command line, with real agents."""

import hashlib
import os
import pty
import subprocess
import threading
from contextlib import suppress
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from tests.lake.scenes import MIB, tree
from tests.processes import SHELL_APP, UNISOLATED, eventually
from tests.requirements import missing

SUM_APP = 'name = "sum"\ncommand = ["sha256sum", "{input}"]\nstdout = "sum"\nparams.input.type = "file"'


@pytest.fixture
def url(tmp_path):
    (served := tmp_path / "served").mkdir()
    (served / "ref.fa").write_text(">r\nACGT\n")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/ref.fa"
        server.shutdown()


def test_a_url_is_stored_only_with_its_checksum_and_shared_on_request(sites, url, tmp_path):
    a, b = sites.org("a", apps={}), sites.org("b", apps={})
    sites.connect(a, b)
    a.env["no_proxy"] = "*"
    good = hashlib.md5(b">r\nACGT\n").hexdigest()
    for source, options, status, cause in (
        (url, (), 2, "needs --checksum"),
        (url, ("--checksum", f"sha256:{good}"), 2, "is not a checksum"),
        (f"{url}?token=secret", ("--checksum", "0" * 64), 1, "nothing was stored"),
        (f"{url}.gz", ("--checksum", good), 1, "the server says 404"),
    ):
        told = a.lidc("data", "put", source, "a/ref", *options, status=status).stderr
        assert (cause in told, "secret" in told) == (True, False)
    assert a.json("data", "ls") == []
    assert a.json("data", "put", url, "a/ref", "--checksum", f"MD5:{good.upper()}")["size"] == 8
    eventually(lambda: b.sees(a) == "alive")
    assert "may not read it" in b.lidc("data", "get", "a/ref", "copy", status=1).stderr
    assert a.lidc("data", "share", "a/ref", "--with", "b").stdout == "a/ref: shared with b\n"
    b.lidc("data", "get", "a/ref", "copy")
    assert (tmp_path / "copy").read_text() == ">r\nACGT\n"


def test_a_job_gets_its_input_whole_though_the_runner_is_killed_while_it_comes(sites, tmp_path):
    a, b = sites.org("a", apps={}), sites.org("b", apps={"sum.toml": SUM_APP})
    sites.connect(a, b)
    (tmp_path / "in").write_bytes(content := os.urandom(MIB) * 400)
    job = a.lidc("submit", "sum", "input=in", "--retries", 0).stdout.strip()
    eventually(lambda: any(tree_sizes(b.dir / "lake/incoming") + tree_sizes(b.dir / "lake/blobs")))
    b.stop(kill=True)
    b.start()
    a.lidc("wait", job)
    a.lidc("fetch", job, "--out", "out")
    assert (tmp_path / "out/sum").read_text().split()[0] == hashlib.sha256(content).hexdigest()
    assert (tree_sizes(b.dir / "lake/blobs"), tree_sizes(b.dir / "lake/incoming")) == ([len(content)], [])


def tree_sizes(root):
    with suppress(FileNotFoundError):
        return [path.stat().st_size for path in root.rglob("*") if path.is_file()]
    return []


def test_a_disk_that_is_really_full_refuses_work_and_damages_nothing(sites, tmp_path):
    if os.getuid():
        missing("root, to mount a small disk")
    a = sites.org("a", apps={"sh.toml": SHELL_APP}, start=False)
    (disk := tmp_path / "disk").mkdir()
    with open(a.dir / "lidc.toml", "a") as settings:
        settings.write(f'\n[folders]\nlake = "{disk}/lake"\n')
    a.prefix = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs -o size=80m none "$0"; exec "$@"', disk]
    a.start()
    a.prefix = []
    (tmp_path / "small").write_bytes(content := os.urandom(MIB))
    (tmp_path / "large").write_bytes(os.urandom(20 * MIB))
    a.lidc("data", "put", "small", "a/small")
    assert "no room for 20MiB: its disk is full" in a.lidc("data", "put", "large", "a/large", status=1).stderr
    filler = f"/proc/{a.process.pid}/root{disk}/filler"
    assert subprocess.run(
        ["dd", "if=/dev/zero", f"of={filler}", "bs=1M", "count=99"], capture_output=True
    ).returncode
    assert "lake folder is full" in a.lidc("submit", "sh", "script=true", status=1).stderr
    a.lidc("data", "get", "a/small", "copy")
    os.unlink(filler)
    assert ((tmp_path / "copy").read_bytes(), a.json("run", "sh", "script=true")["state"]) == (
        content,
        "Completed",
    )
    assert [found["name"] for found in a.json("data", "ls")] == ["/ndn/k8s/data/a/small/v=1"]


def test_a_sheet_shows_its_progress_sums_up_its_failures_and_is_rerun(sites, tmp_path):
    a = sites.org("a", *UNISOLATED, apps={"sh.toml": SHELL_APP})
    sheet, out, gate = tmp_path / "samples.csv", tmp_path / "results", tmp_path / "gate"
    rows = f"Sample;Script\r\ngood;until [ -e {gate} ]\ndo sleep 0.1\ndone && echo ok >x.out\r\n;\r\nbad;exit 3\r\n"
    sheet.write_text(rows.replace(";until", ';"until').replace("x.out", 'x.out"'), encoding="utf-8-sig")
    screen, terminal = pty.openpty()
    a.env["TERM"], shown = "xterm", b""
    with a.popen(
        "run", "sh", "--each", sheet, "--out", out, stdout=subprocess.PIPE, stderr=terminal
    ) as running:
        os.close(terminal)
        try:
            while b"1 failed, 1 running" not in shown:
                shown += os.read(screen, 4096)
        finally:
            gate.touch()
        with suppress(OSError):
            while part := os.read(screen, 4096):
                shown += part
        assert (running.stdout.read(), running.wait()) == (f"{out}/good\n", 1)
    os.close(screen)
    assert b"2 samples: 1 completed, 1 failed" in shown
    assert b"bad: sh exited with status 3" in shown
    sheet.write_text(sheet.read_text().replace("exit 3", "echo mended >x.out"))
    again = a.lidc("run", "sh", "--each", sheet, "--out", out)
    assert "1 had completed before" in again.stderr
    assert tree(out) == {"good/x.out": b"ok\n", "bad/x.out": b"mended\n"}
    found = a.json("status", again.stderr.split()[1].rstrip(":"))
    assert (found["state"], list(found["samples"])) == ("Completed", ["good", "bad"])


def test_a_batch_with_no_terminal_says_why_it_waits(sites, tmp_path):
    a = sites.org("a", apps={"sh.toml": SHELL_APP})
    (sheet := tmp_path / "waits.csv").write_text("sample,script\none,true\n")
    words = "run", "sh", "--each", sheet, "--require", "TARGET.Cpus > 999", "--out", tmp_path
    with a.popen(*words, stderr=subprocess.PIPE) as run:
        try:
            told = next(line for line in run.stderr if "waiting" in line)
        finally:
            run.kill()
    assert "TARGET.Cpus > 999" in told
