"""A private dataset from one agent to another, beside HTTPS with curl and SHA-256. Both end verified and synced.

`speed` runs on loopback. `far` puts 100 ms between the two, and needs root and wirefilter. `memory` takes a 10 GiB file
and a folder of 100,000 files to a job at another org, and needs 35 GiB of disk.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.lab.hosts import Internet
from tests.lab.namespaces import Lab
from tests.processes import Site, Sites, eventually

APP = """\
name = "count"
command = ["sh", "-c", 'find "$@" -type f | wc -l', "sh", ["{file}"], ["{folder}"]]
stdout = "count.txt"
params.file = { type = "file", optional = true }
params.folder = { type = "dir", optional = true }
"""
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
# Timed inside one program, since starting Python is no part of a transfer.
PIN = """
import asyncio, sys, time
from lidc_agent.client import datasets
from lidc_agent.client.session import Session
from lidc_agent.folder.layout import Folder
from lidc_agent.protocol.data import DataName
async def main():
    session = Session.of(Folder())
    await session.agent()
    began = time.monotonic()
    await datasets.pin(session, DataName.parse(sys.argv[1]))
    print(time.monotonic() - began)
asyncio.run(main())
"""


def random_file(path: Path, mib: int) -> None:
    with open(path, "wb") as file:
        for _ in range(mib):
            file.write(os.urandom(2**20))


def speed(sites: Sites, origin: Site, reader: Site, host: str, mib: int, rounds: int) -> None:
    def run(site: Site, *words: str) -> str:
        command = [*site.prefix, *words]
        return subprocess.run(
            command, cwd=sites.root, env=site.env, check=True, capture_output=True, text=True
        ).stdout

    certificate = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    run(origin, "openssl", *certificate.split(), "-subj", "/CN=bench", "-addext", f"subjectAltName=IP:{host}")
    command = [*origin.prefix, sys.executable, "-c", SERVER, host]
    times: dict[str, list[float]] = {"HTTPS, curl and SHA-256": [], "agent to agent": [], "user to agent": []}
    https, ours, put = times.values()
    with subprocess.Popen(command, cwd=sites.root, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = f"https://{host}:{int(server.stdout.readline())}/file"
            for number in range(rounds):
                random_file(sites.root / "file", mib)
                os.sync()
                began = time.monotonic()
                origin.lidc("data", "put", "file", name := f"origin/file-{number}")
                put.append(time.monotonic() - began)
                origin.lidc("data", "share", name, "--with", "reader")
                began = time.monotonic()
                fetch = f"curl -sS --noproxy '*' --cacert cert.pem {url} | tee copy | openssl dgst -sha256; sync copy"
                run(reader, "bash", "-eo", "pipefail", "-c", fetch)
                https.append(time.monotonic() - began)
                (sites.root / "copy").unlink()
                os.sync()
                ours.append(float(run(reader, sys.executable, "-c", PIN, name)))
                reader.lidc("data", "unpin", name)
                origin.lidc("data", "rm", name)
        finally:
            server.terminate()
    for label, seconds in times.items():
        rates = sorted(mib * 2**20 / each / 1e6 for each in seconds)
        print(f"{label:<24} {statistics.median(rates):6.1f} MB/s ({rates[0]:.1f} to {rates[-1]:.1f})")
    print(f"agent to agent is {statistics.median(https) / statistics.median(ours):.2f} times HTTPS")


def memory(sites: Sites, home: Site, runner: Site) -> None:
    with open(sites.root / "file", "wb") as file:
        file.truncate(10 * 2**30)
    for number in range(100_000):
        (folder := sites.root / "folder" / f"{number // 1000:03}").mkdir(parents=True, exist_ok=True)
        (folder / f"read-{number}.fa").write_bytes(os.urandom(1000))
    for kind, count in (("file", 1), ("folder", 100_000)):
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
        sites = running.enter_context(Sites(root))
        origin = sites.org("origin", apps={}, start=False)
        reader = sites.org("reader", apps={"count.toml": APP}, start=False)
        for number, site in enumerate((origin, reader), 1) if internet else ():
            site.prefix = internet.host(number, number - 1)
            (site.dir / "lidc.toml").write_text(f'listen = "10.201.0.{number}:6464"')
        sites.connect(origin.start(), reader.start())
        eventually(lambda: origin.sees(reader) == reader.sees(origin) == "alive")
        if options.what == "memory":
            memory(sites, origin, reader)
        else:
            speed(
                sites, origin, reader, "10.201.0.1" if internet else "127.0.0.1", options.mib, options.rounds
            )


if __name__ == "__main__":
    main()
