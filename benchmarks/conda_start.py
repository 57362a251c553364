"""How long a job takes to start at a partner with a new conda environment, with the same one again, and with none.

Each time is from the start of `lidc exec` to the instant that the job's `date` prints. The environment is Python and
NumPy from conda-forge. It is solved and downloaded beforehand, so no figure depends on the internet. Each round has
new agents, so its first job also pays for the upload and the transfer.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from subprocess import PIPE

from lidc_agent import Client
from tests.processes import Site, Sites, eventually

PACKAGES = "python=3.12 numpy"
REPEATS = 5


def start_s(user: Site, *options: str) -> float:
    began = time.time()
    with user.popen("exec", *options, "--", "date", "+%s.%N", stdout=PIPE, stderr=PIPE) as process:
        out, err = process.communicate()
    assert process.returncode == 0, err
    return float(out) - began


def one_round(root: Path, times: dict[str, list[float]]) -> None:
    with Sites(Path(tempfile.mkdtemp(dir=root)), forks=False) as sites:
        home, lab = sites.org("home", apps={}), sites.org("lab", apps={})
        sites.connect(home, lab)
        lab.lidc("apps", "add", "command", "--yes")
        lab.lidc("allow", "home", "--add-app", "command")
        eventually(lambda: home.json("apps"))
        home.lidc("conda", "lock", PACKAGES)
        start_s(home)
        times["first job with it"].append(start_s(home, "--conda", PACKAGES))
        times["second job with it"].append(start_s(home, "--conda", PACKAGES))
        times["job with none"] += [start_s(home) for _ in range(REPEATS)]
        with Client(home.dir) as client:
            client.put_conda(PACKAGES)
            for _ in range(20 * REPEATS):
                began = time.perf_counter()
                client.put_conda(PACKAGES)
                times["put_conda, unchanged"].append(time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, times = parser.parse_args().rounds, defaultdict[str, list[float]](list)
    with tempfile.TemporaryDirectory(prefix="lidc-bench-") as root:
        os.environ |= {"XDG_CACHE_HOME": f"{root}/cache", "CONDA_CHANNELS": "conda-forge"}
        for _ in range(rounds):
            one_round(Path(root), times)
    for what, found in times.items():
        print(f"{what}: median {statistics.median(found):.3f} s, from {min(found):.3f} to {max(found):.3f}")


if __name__ == "__main__":
    main()
