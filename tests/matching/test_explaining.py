import pytest

from lidc_agent.classad.outline import clauses
from lidc_agent.matching.vocabulary import find_mistakes, vocabulary
from tests.matching.scenes import Pair, job


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ('a && (b || c) && ((d == "x && y" && f(g && h)))', ["a", "b || c", 'd == "x && y"', "f(g && h)"]),
        ("a && b || c", None),
        ("a && b ? c : d", None),
        ("(a && b) == (c && d)", None),
        ("!(a && b)", None),
    ],
)
def test_clauses(text, parts):
    assert clauses(text) == (parts or [text])


def test_a_verdict_has_the_side_the_clause_both_values_and_the_message(tmp_path):
    rule = "name = 'modest'\nexpr = 'RequestCpus <= 64 && TARGET.RequestMemory <= Memory / 4'\nmessage = 'Ask us'"
    pair = Pair(tmp_path, f"[[accept.require]]\n{rule}")
    told = pair.verdict(job(mem=20000))
    assert (told.side, told.rule, told.clause, told.message) == (
        "accept",
        "modest",
        "TARGET.RequestMemory <= Memory / 4",
        "Ask us",
    )
    assert told.values == {"the job's RequestMemory": "20000", "the cluster's Memory": "49152"}
    assert pair.change(job(mem=20000)) == "mem 20000MiB to 12GiB would fit lab-b/k8s"


@pytest.mark.parametrize(
    ("accept", "asked", "change"),
    [
        ("", job(mem=65536), "mem 64GiB to 48GiB"),
        ("", job(100, mem=65536), "cpu 100 to 64 and mem 64GiB to 48GiB"),
        ("", job(gpu=3), "gpu 3 to 2"),
        ("show.MaxRuntime = '90m'", job(time=86400), "time 1d to 1h30m"),
        ("quota.cpu_hours = 10", job(4), "time unlimited to 2h30m"),
        ("require = [{ expr = 'RequestCpus >= 8' }]", job(2), "cpu 2 to 8"),
        ("require = [{ expr = 'RequestMemory <= 1024 * RequestCpus' }]", job(7, mem=8192), "cpu 7 to 8"),
        (
            "show = [{ Cpus = 8, Memory = '16GiB' }, { Cpus = 4, Memory = '32GiB' }]",
            job(8, mem=17000),
            "mem 17000MiB to 16GiB",
        ),
        ("", job(require="Cpus > 1 && TARGET.Ssd"), "dropping TARGET.Ssd from --require"),
        ("", job(99, require="TARGET.Ssd"), "cpu 99 to 64, without --require,"),
    ],
)
def test_the_smallest_change(tmp_path, accept, asked, change):
    assert Pair(tmp_path, f"[accept]\n{accept}").change(asked) == f"{change} would fit lab-b/k8s"


def test_a_clause_that_is_too_costly_or_of_the_wrong_type_says_so(tmp_path):
    told = Pair(tmp_path).verdict(job(require='TARGET.Cpus > "many"'))
    assert told.values["its value"] == "error, from a wrong type or from over 100,000 steps"


def test_closed_hours_say_when_they_open_and_nothing_is_suggested_that_would_not_match(tmp_path):
    pair = Pair(tmp_path, "[[accept.require]]\nwhen = 'RequestCpus > 4'\nhours = 'Sat'")
    assert (
        pair.change(job(8), "Fri 22:30")
        == "cpu 8 to 4 would fit lab-b/k8s; its hours begin in 1h30m, at Sat 00:00"
    )
    assert Pair(tmp_path, "[[accept.require]]\nexpr = 'Owner == \"bo\"'").change(job(99)) == ""
    assert Pair(tmp_path, "[accept]\nshow.Cpus = 0").change(job()) == ""


@pytest.mark.parametrize(
    ("text", "job_scope", "words"),
    [
        ("TARGET.Region == EU", "MY", 'for text, "EU".'),
        ('TARGET.Regoin == "EU"', "MY", "no cluster declares the attribute Regoin. Did you mean 'Region'?"),
        ("3 < TARGET.Region", "MY", "Region is a string, and is compared with a number"),
        ('TARGET.Memory > "4GiB"', "MY", "Memory is a number, and is compared with a string"),
        ("MY.RequestCpus > 4", "TARGET", "write TARGET.RequestCpus"),
        ("TARGET.RequestCpu > 4", "TARGET", "Did you mean 'RequestCpus'?"),
        ('Region == "EU"', "MY", "a user could set Region with --attr"),
        ('TARGET.Project == "x" && size(MY.Region) > 1 && MY.Region =!= undefined', "TARGET", None),
    ],
)
def test_unknown_attributes_and_wrong_types_are_found(text, job_scope, words):
    found = list(find_mistakes(text, job_scope, vocabulary([{"Region": "EU"}]), None, "no cluster declares"))
    assert [words in mistake for mistake in found] == [True] * bool(words), found
