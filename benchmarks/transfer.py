"""The commands that move a private file, timed end to end beside HTTPS with curl and SHA-256.

Each ends verified and synced. `speed` runs on loopback. `far` puts 100 ms in the path of each, and needs root and
wirefilter. `memory` takes a 10 GiB file and a folder of 100,000 files to a job at another org, and needs 35 GiB
of disk.
"""

import argparse
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from tests.lab.hosts import Internet
from tests.lab.namespaces import Lab
from tests.processes import LIDC, Site, Sites, eventually

APP = """\
name = "count"
command = ["sh", "-c", 'find "$@" -type f | wc -l', "sh", ["{file}"], ["{folder}"]]
stdout = "count.txt"
params.file = { type = "file", optional = true }
params.folder = { type = "dir", optional = true }
"""
RANDOM_APP = """\
name = "random"
command = ["head", "-c", "{size}", "/dev/urandom"]
stdout = "random.bin"
params.size = { type = "string" }
"""
BASELINE = "HTTPS, curl and SHA-256"
SERVER = """
import functools, http.server, shutil, ssl, sys
class Handler(http.server.SimpleHTTPRequestHandler):
    copyfile = lambda self, source, out: shutil.copyfileobj(source, out, 2**20)
    log_message = lambda *_: None
server = http.server.HTTPServer((sys.argv[1], 0), Handler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("cert.pem", "key.pem")
server.socket = context.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()
"""


def random_file(path: Path, mib: int) -> None:
    with open(path, "wb") as file:
        for _ in range(mib):
            file.write(os.urandom(2**20))


def run(site: Site, *words: str) -> str:
    command = [*site.prefix, *words]
    return subprocess.run(
        command, cwd=site.cwd, env=site.env, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


@contextmanager
def https_server(site: Site, host: str) -> Iterator[str]:
    """Serve the working folder, and yield its URL."""
    certificate = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    run(site, "openssl", *certificate.split(), "-subj", "/CN=bench", "-addext", f"subjectAltName=IP:{host}")
    command = [*site.prefix, sys.executable, "-c", SERVER, host]
    with subprocess.Popen(command, cwd=site.cwd, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"https://{host}:{int(server.stdout.readline())}"
        finally:
            server.terminate()


def cpu_s() -> float:
    """The processor time of all our children so far, both the running servers and the commands that have ended."""
    me = psutil.Process()
    ended = me.cpu_times()
    return ended.children_user + ended.children_system + sum(sum(c.cpu_times()[:2]) for c in me.children())


def speed(origin: Site, owner: Site, reader: Site, host: str, mib: int, rounds: int) -> None:
    """`owner` is a user of the origin, and `reader` a user of another org, at her own agent."""
    root = origin.cwd
    wall: dict[str, list[float]] = defaultdict(list)
    cpu: dict[str, list[float]] = defaultdict(list)

    def timed(label: str, site: Site, *words: str) -> None:
        os.sync()
        began, used_s = time.monotonic(), cpu_s()
        run(site, *words)
        wall[label].append(time.monotonic() - began)
        cpu[label].append(cpu_s() - used_s)

    def discard(copy: Path) -> None:
        assert copy.stat().st_size == mib * 2**20
        copy.unlink()

    random_file(root / "file", mib)
    job = owner.lidc("submit", "random", f"size={mib}M").stdout.strip()
    owner.lidc("wait", job)
    with https_server(origin, host) as url:
        curl = f"curl -sS --noproxy '*' --cacert cert.pem {url}/file | tee copy | openssl dgst -sha256; sync copy"
        for number in range(rounds):
            # The lake stores whole files, so with another start all of it is sent again.
            with open(root / "file", "r+b") as file:
                file.write(os.urandom(16))
            name = f"origin/file-{number}"
            timed(BASELINE, reader, "bash", "-eo", "pipefail", "-c", curl)
            discard(root / "copy")
            timed("lidc data put", owner, *LIDC, "data", "put", "file", name)
            owner.lidc("data", "share", name, "--with", "reader")
            timed("lidc data get", reader, *LIDC, "data", "get", name, "copy")
            discard(root / "copy")
            timed("lidc fetch", owner, *LIDC, "fetch", job, "--out", "out")
            discard(root / "out/random.bin")
            shutil.rmtree(root / "out")
            timed("agent to agent (pin)", reader, *LIDC, "data", "pin", name)
            reader.lidc("data", "unpin", name)
            owner.lidc("data", "rm", name)
    for label, seconds in wall.items():
        rates = sorted(mib * 2**20 / each / 1e6 for each in seconds)
        ratio = statistics.median(wall[BASELINE]) / statistics.median(seconds)
        print(
            f"{label:<24} {statistics.median(rates):6.1f} MB/s ({rates[0]:.1f} to {rates[-1]:.1f}), "
            f"{ratio:.2f} times HTTPS, {statistics.median(cpu[label]):.1f} s of CPU"
        )


def memory(sites: Sites, home: Site, runner: Site) -> None:
    with open(sites.root / "file", "wb") as file:
        file.truncate(10 * 2**30)
    for number in range(100_000):
        (folder := sites.root / "folder" / f"{number // 1000:03}").mkdir(parents=True, exist_ok=True)
        (folder / f"read-{number}.fa").write_bytes(os.urandom(1000))
    for kind, count in (("file", 1), ("folder", 100_000)):
        for site in (home, runner):  # A peak lasts as long as its process.
            site.stop()
            site.start()
        began = time.monotonic()
        assert (
            home.popen("run", "count", f"{kind}={kind}", "--out", "out", stdout=subprocess.DEVNULL).wait()
            == 0
        )
        assert int((sites.root / "out/count.txt").read_text()) == count
        status = (Path(f"/proc/{site.process.pid}/status").read_text() for site in (home, runner))
        peaks = [int(re.search(r"VmHWM:\s*(\d+)", text)[1]) * 1024 / 1e6 for text in status]
        print(
            f"{kind}, {time.monotonic() - began:.0f} s: peak RSS {peaks[0]:.0f} MB at home, {peaks[1]:.0f} at runner"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("speed", "far", "memory"), nargs="?", default="speed")
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with ExitStack() as running:
        root = Path(running.enter_context(tempfile.TemporaryDirectory(prefix="lidc-bench-")))
        internet = Internet(running.enter_context(Lab()), 100) if options.what == "far" else None
        sites = running.enter_context(Sites(root, forks=False))
        origin = sites.org("origin", apps={"random.toml": RANDOM_APP}, start=False)
        reader = sites.org("reader", apps={"count.toml": APP}, start=False)
        for number, site in enumerate((origin, reader), 1) if internet else ():
            site.prefix = internet.host(number, number - 1)
            (site.dir / "lidc.toml").write_text(f'listen = "10.201.0.{number}:6464"')
        sites.connect(origin.start(), reader.start())
        eventually(lambda: origin.sees(reader) == reader.sees(origin) == "alive")
        if options.what == "memory":
            memory(sites, origin, reader)
        elif internet:
            # She works at the reader's host, so that her put and her fetch cross the distance too.
            owner = sites.folder("owner")
            owner.prefix = reader.prefix
            owner.lidc("join", origin.lidc("invite", "--user", "owner").stdout.strip())
            speed(origin, owner, reader, "10.201.0.1", options.mib, options.rounds)
        else:
            speed(origin, origin, reader, "127.0.0.1", options.mib, options.rounds)


if __name__ == "__main__":
    main()
