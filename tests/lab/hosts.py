"""Hosts in network namespaces of their own, on two networks with a slow link between them, and some behind NAT."""

import subprocess
import tempfile
from pathlib import Path

from tests.lab.namespaces import TIED, sh
from tests.processes import eventually
from tests.requirements import need_program


class Internet:
    """Host n has the address 10.201.0.n, or if `hidden` a private one behind a router with that address."""

    def __init__(self, lab, delay_ms, bytes_per_s=None):
        for program in ("nft", "vde_switch", "wirefilter"):
            need_program(program)
        self._lab, self._core, self._edges = lab, lab.new_network(), {}
        for side in "01":
            run(self._core, f"ip link add br{side} type bridge", f"ip link set br{side} up")
            run(self._core, f"ip tuntap add tap{side} mode tap", f"ip link set tap{side} master br{side} up")
        # The kernel's own netem is often missing, so frames take a detour through wirefilter.
        hub, inside = Path(tempfile.mkdtemp(dir=lab.root), "hub"), (*TIED, "nsenter", f"--net={self._core}")
        quiet = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        lab.start(*inside, "vde_switch", "--hub", "--tap", "tap0", "--sock", hub, **quiet)
        eventually((hub / "ctl").exists)
        throttle = ("-b", str(bytes_per_s)) if bytes_per_s else ()
        lab.start(
            *inside, "wirefilter", "-v", f"{hub}:tap://tap1", "-d", str(delay_ms / 2), *throttle, **quiet
        )

    def host(self, number, side, hidden=False):
        """Returns the words that run a command there."""
        edge = self._edges[number] = self._lab.new_network()
        run(
            self._core,
            f"ip link add h{number} type veth peer name eth0 netns {edge}",
            f"ip link set h{number} master br{side} up",
        )
        run(edge, f"ip address add 10.201.0.{number}/24 dev eth0", "ip link set eth0 up")
        if not hidden:
            return ["nsenter", f"--net={edge}"]
        inner = self._lab.new_network()
        run(
            edge,
            f"ip link add lan type veth peer name eth0 netns {inner}",
            "ip address add 192.168.7.1/24 dev lan",
            "ip link set lan up",
        )
        run(
            inner,
            "ip address add 192.168.7.2/24 dev eth0",
            "ip link set eth0 up",
            "ip route add default via 192.168.7.1",
        )
        run(edge, "echo 1 >/proc/sys/net/ipv4/ip_forward")
        _nft(
            edge,
            "table ip nat { chain out { type nat hook postrouting priority 100; oifname eth0 masquerade; }; }",
        )
        return ["nsenter", f"--net={inner}"]

    def isolate(self, numbers):
        """Packets between these hosts and the rest vanish."""
        others = ", ".join(f"10.201.0.{number}" for number in self._edges if number not in numbers)
        for number in numbers:
            chains = (
                f"chain {hook} {{ type filter hook {hook} priority -300; ip {field} {{ {others} }} drop; }};"
                for hook, field in (("prerouting", "saddr"), ("postrouting", "daddr"))
            )
            _nft(self._edges[number], f"table ip cut {{ {' '.join(chains)} }}")

    def heal(self, numbers):
        for number in numbers:
            _nft(self._edges[number], "delete table ip cut")


def run(network, *lines):
    sh("nsenter", f"--net={network}", "sh", "-ec", "\n".join(lines))


def _nft(network, text):
    sh("nsenter", f"--net={network}", "nft", "-f", "-", input=text + "\n")
