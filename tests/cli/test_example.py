"""docs/example.md, run as it stands, with real agents and BLAST."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.lake.scenes import tree
from tests.processes import eventually
from tests.requirements import missing, need_program

PAGE = (Path(__file__).parents[2] / "docs" / "example.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.long
@pytest.mark.timeout(600)
def test_the_worked_example_equals_a_direct_run_and_moves_the_database_once(sites, tmp_path):
    need_program("makeblastdb")
    for path in re.findall(r"/usr/share/\S+", PAGE):
        if not Path(path).exists():
            missing(f"{path} (from Debian's bowtie-examples and spades)")
    apps = {text.split()[1]: text for text in blocks("toml")}
    home, clusters = sites.org("uni-a", apps={}), [sites.org(name, "--cpu", 1, apps=apps) for name in "bcd"]
    sites.connect(home, *clusters)
    eventually(lambda: all(home.sees(cluster) == "alive" for cluster in clusters))

    def bash(script):
        env = home.env | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        done = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", script], cwd=tmp_path, env=env, capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    bash("".join(blocks("sh")))
    direct = bash(
        "makeblastdb -in ecoli.fa -dbtype nucl -out db >&2; cat reads/*.fa | blastn -db db -outfmt 6"
    )
    assert (tmp_path / "merged/hits.tsv").read_bytes() == direct
    assert direct.count(b"\n") > 1000
    assert len(tree(tmp_path / "results")) == 99
    assert tree(tmp_path / "again") == tree(tmp_path / "results")
    assert (tmp_path / "mapped/hits.tsv").read_bytes() == bash(
        "blastn -query reads/s01.fa -subject ecoli.fa -outfmt 6"
    )

    made, *later = home.json("jobs")
    searches = [job for job in later if job["app"] == "search"]
    assert Counter(job["cached"] for job in searches) == {False: 99, True: 99}
    assert {job["cluster"] for job in searches} == {"b/main", "c/main", "d/main"}
    crossings = {
        f"{site.name}/main": site.log.read_text().count(f"of uni-a/jobs/{made['id']}/") for site in clusters
    }
    assert crossings == {"b/main": 1, "c/main": 1, "d/main": 1} | {made["cluster"]: 0}
