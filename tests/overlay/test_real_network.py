"""A dozen real agents over real delay, NAT and a partition do what the simulator says."""

import pytest

from benchmarks.real_network import CUT_OFF, HIDDEN, HOSTS, Real, simulated
from simulator.world import simulate
from tests.processes import SHELL_APP, eventually


@pytest.mark.timeout(900)
@pytest.mark.xdist_group("hosts")
@pytest.mark.long
def test_real_agents_group_relay_part_and_merge_as_simulated_ones_do(lab, sites, tmp_path):
    real = Real(lab, sites)
    expected = simulate(simulated, tmp_path / "world").groups
    assert expected == [list(range(1, 7)), list(range(7, 13))]
    eventually(lambda: all(real.groups(n) == expected for n in (1, 12, *HIDDEN)), 240)
    assert "└── group" in real.sites[1].lidc("groups").stdout
    assert real.job_between(*HIDDEN) == f"o{HIDDEN[1]}/main"

    real.internet.isolate(CUT_OFF)
    eventually(
        lambda: real.dead(1) == set(CUT_OFF) and real.dead(CUT_OFF[0]) == set(HOSTS) - set(CUT_OFF), 240
    )
    real.internet.heal(CUT_OFF)
    eventually(lambda: not any(map(real.dead, HOSTS)), 240)


@pytest.mark.parametrize(("listen", "announced"), [("[::1]", "[::1]"), ("127.0.0.1", "localhost")])
def test_an_address_may_be_ipv6_or_a_name(in_lab, sites, listen, announced):
    a, b = sites.org("a", apps={"sh.toml": SHELL_APP}, start=False), sites.org("b", apps={}, start=False)
    (a.dir / "lidc.toml").write_text(f'listen = "{listen}:6464"\naddresses = ["{announced}:6464"]')
    (b.dir / "lidc.toml").write_text("")
    sites.connect(a.start(), b.start())
    assert b.json("run", "sh", "script=true")["cluster"] == "a/main"
    assert "Left the overlay" in a.lidc("leave").stderr
    eventually(lambda: b.sees(a) == "left")
