"""`lidc find` and gangs, from the command line."""

import pytest

from lidc_agent import Client
from tests.processes import SHELL_APP, eventually


@pytest.fixture
def matrix(tmp_path):
    (path := tmp_path / "rtts.csv").write_text(",a,b,c,d\na,,3,4,90\nb,,,5,95\nc,,,,20\nd,,,,\n")
    return str(path)


@pytest.mark.parametrize(
    ("flags", "clusters", "verdict"),
    [
        ("--count 3 --within 5ms", "abc", "optimal"),
        ("--count 3 --within 4.9ms", "", "impossible"),
        ("--count 2 --apart 90ms", "bd", "optimal"),
        ("--count 2..4 --within 20ms --rank count()", "abc", "optimal"),
        ('--count 2 --within 4ms --require Cluster!="b"', "ac", "optimal"),
        ("--count 5", "", "impossible"),
    ],
)
def test_a_matrix_is_searched_with_no_agent(sites, matrix, flags, clusters, verdict):
    found = sites.folder("none").json("find", "--matrix", matrix, *flags.split(), status=int(not clusters))
    assert (found["clusters"], found["verdict"]) == (list(clusters), verdict)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--within 5ms", "--count"),
        ("--count 3..2", "such as 3 or 2..5"),
        ("--count 1000", "256"),
        ("--count 2 --within 5", "unit"),
        ("--count 2 --such-that Cpus>4", "sum, min, max or count"),
        ("--count 2 --such-that sum(Cpus)*sum(Gpus)>4", "multiplied"),
    ],
)
def test_a_wrong_query_is_named(sites, matrix, flags, words):
    assert words in sites.folder("none").lidc("find", "--matrix", matrix, *flags.split(), status=2).stderr


def test_the_cheapest_set_is_found_and_a_gang_runs_on_it(sites, tmp_path):
    home, prices = sites.org("home", apps={}), {"b": 1, "c": 9, "d": 2}
    clusters = [sites.org(name, apps={"sh.toml": SHELL_APP}, start=False) for name in prices]
    for site in clusters:
        settings = site.dir / "lidc.toml"
        settings.write_text(
            settings.read_text().replace("[attributes]\n", f"[attributes]\nPrice = {prices[site.name]}\n")
        )
        site.start()
    sites.connect(home, *clusters)
    query = ["--count", "1..3", "--such-that", "sum(Cpus) >= 8 && sum(Price) < 5", "--rank", "-sum(Price)"]
    eventually(lambda: [len(app["clusters"]) for app in home.json("apps")] == [3])
    assert home.lidc("find", *query).stdout.split() == ["b/main", "d/main"]
    with Client(home.dir) as client:
        found = client.find(2, rank="sum(Price)")
    assert (found.clusters, found.verdict, found.rank) == (("c/main", "d/main"), "optimal", 11)

    script = "script=echo $LIDC_PART of $LIDC_PARTS: $LIDC_SIBLINGS >who.out"
    assert "b/main, d/main" in home.lidc("submit", "sh", script, *query, "--dry-run").stderr
    home.lidc("submit", "sh", script, "--count", 4, "--dry-run", status=1)
    home.lidc("run", "sh", script, *query, "--out", "out")
    assert sorted(path.name for path in (tmp_path / "out").glob("[!.]*")) == ["0", "1"]
    assert (tmp_path / "out/1/who.out").read_text() == "1 of 2: b/main,d/main\n"
