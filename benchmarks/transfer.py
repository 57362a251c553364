"""A large input to another org's runner: how fast it moves, and what memory the agents need for it.

The baseline is a local copy of the same file with SHA-256.
"""

import argparse
import hashlib
import os
import shutil
import time

import psutil

from benchmarks.overlay import two_orgs
from lidc_agent import Client

APP = 'name = "sum"\ncommand = ["sha256sum", "{input}"]\n[params]\ninput = { type = "file" }\n'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024)
    mib = parser.parse_args().mib
    with two_orgs(APP) as (home, pids), Client(home) as client:
        path = home.parent / "input"
        with open(path, "wb") as file:
            for _ in range(mib):
                file.write(os.urandom(2**20))
        began = time.monotonic()
        with open(shutil.copyfile(path, home.parent / "copy"), "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        copied = time.monotonic()
        job = client.submit("sum", {"input": path})
        uploaded, agents, peak = time.monotonic(), [psutil.Process(pid) for pid in pids], 0
        while client.status(job).state == "Pending":
            peak = max(peak, *(agent.memory_info().rss for agent in agents))
            time.sleep(0.05)
        staged = time.monotonic()
        assert b"".join(client.logs(client.wait(job))).decode().startswith(digest)
    for label, seconds in (
        ("local copy and SHA-256", copied - began),
        ("user to home", uploaded - copied),
        ("home to runner", staged - uploaded),
    ):
        print(f"{label:<24} {mib * 2**20 / seconds / 1e6:6.0f} MB/s")
    print(f"larger agent's peak RSS  {peak / 1e6:6.0f} MB while {mib} MiB went from home to runner")


if __name__ == "__main__":
    main()
