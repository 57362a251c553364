"""One job against 10,000 clusters, beside HTCondor's classad2 on the same constraints.

Each side has its descriptions ready, as a home and a negotiator do, and must find the same matches.
"""

import argparse
import os
import random
import time
from collections.abc import Callable

from lidc_agent.classad import AbsTime
from lidc_agent.matching.ads import Description, JobAd, NodeAd
from lidc_agent.matching.match import match
from lidc_agent.matching.rules import guard_of
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.partitions import NodeGroup, Partition
from lidc_agent.protocol.request import Request
from lidc_agent.protocol.resources import Resources
from lidc_agent.protocol.terms import Gate, Rule, Shown, Terms

KEY = "sha256:" + "0" * 64
FITS = "TARGET.Cpus >= MY.RequestCpus && TARGET.Memory >= MY.RequestMemory"
REQUIRE = 'TARGET.OpSys == "LINUX" && TARGET.Region == "EU"'
RULES = (
    "TARGET.RequestCpus <= 16 || MY.LocalHour >= 18 || MY.LocalHour < 6",
    'TARGET.Project == "kidney" && TARGET.RequestMemory <= MY.Memory / 2',
    'TARGET.Org != "uni-a" || TARGET.RequestCpus <= {most}',
)


def describe(number: int, rng: random.Random) -> Description:
    size = Resources(rng.choice((4, 16, 64, 128)), 1024 * rng.choice((16, 64, 256)))
    attributes = {
        "OpSys": "LINUX",
        "Arch": "X86_64",
        "Region": rng.choice(("EU", "EU", "US")),
        "Price": rng.random(),
    }
    rule = Rule(rng.choice(RULES).format(most=rng.randrange(1, 33)))
    terms = Terms(Gate(rules=(rule,)), (Shown(attributes, Partition((NodeGroup(size),))),))
    return Description(
        Principal(Org(f"org{number}", KEY), "agent", "c"), terms, (), AbsTime(60 * rng.randrange(10080)), 20.0
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clusters", type=int, default=10_000)
    count, rng = parser.parse_args().clusters, random.Random(0)
    os.environ["CONDOR_CONFIG"] = "ONLY_ENV"
    import classad2
    import htcondor2  # noqa: F401  It sets up classad2's semantics.

    home = Principal(Org("uni-a", KEY), "agent", "hpc")
    request = Request("BLAST", require=REQUIRE, attrs={"Project": "kidney"})
    job = JobAd(Principal(home.org, "user", "ada"), home, request, Resources(8, 24 * 1024), 3600)
    clusters, send = [describe(number, rng) for number in range(count)], (guard_of(Gate()),)

    def theirs(attributes: object, requirements: str) -> object:
        ad = classad2.ClassAd({k: v for k, v in dict(attributes).items() if not isinstance(v, tuple)})
        ad["Requirements"] = classad2.ExprTree(requirements)
        return ad

    their_job = theirs(job.ad, f"{FITS} && {REQUIRE}")
    their_clusters = [theirs(c.alternatives[0][0].ad, c.terms.gate.rules[0].expr) for c in clusters]
    ways: dict[str, Callable[[], list[bool]]] = {
        "lidc-agent": lambda: [type(match(job, seen, send)) is NodeAd for seen in clusters],
        "classad2": lambda: [their_job.symmetricMatch(ad) for ad in their_clusters],
    }
    best_s, found = dict.fromkeys(ways, float("inf")), {}
    for _ in range(9):
        for name, way in ways.items():
            began = time.perf_counter()
            found[name] = way()
            best_s[name] = min(best_s[name], time.perf_counter() - began)
    assert found["lidc-agent"] == found["classad2"]
    print(f"{sum(found['classad2']):,} of {count:,} clusters match; the best of 9 passes each, in turn")
    for name, seconds in best_s.items():
        print(f"{name:<11} {count / seconds:9,.0f} matches a second")
    print(f"{best_s['classad2'] / best_s['lidc-agent']:.1f} times classad2's rate")


if __name__ == "__main__":
    main()
