"""Checks that take other agents: whether they can reach us, and whether our clocks agree."""

import asyncio
from collections.abc import Sequence

from lidc_agent.backends.interface import Finding
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError
from lidc_agent.protocol.admin import DIAL_BACK
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.overview import Overview
from lidc_agent.protocol.versions import PROTOCOL_VERSION, upgrade_advice
from lidc_agent.trust.replay import WINDOW_S
from lidc_agent.units import format_duration

ASKED = 5
TRIES = 20
SKEW_WARNING_S = 30


async def findings(admin: Session, seen: Overview, addresses: Sequence[str]) -> list[Finding]:
    others = [view for view in seen.clusters if view.cluster != seen.agent and view.state != "left"]
    if not others:
        return [
            Finding(
                "peers",
                "warning",
                "none yet, so our clock and address are unchecked; use `lidc invite` or `lidc join`",
            )
        ]
    # Report each of these separately, or they would be lost among the many peers that answer.
    versions = [
        Finding("version", "warning", upgrade_advice(view.cluster, view.protocol))
        for view in others
        if view.protocol != PROTOCOL_VERSION
    ]
    # Other orgs first: our own clusters may be inside our firewall.
    up = sorted(
        (view.cluster for view in others if view.state != "dead"), key=lambda peer: peer.org == seen.agent.org
    )
    asked = await asyncio.gather(*(_ask(admin, peer) for peer in up[:ASKED]))
    answers = {peer: answer for peer, answer in zip(up, asked, strict=False) if answer}
    if not answers:
        usual = "check that they are running, and that this machine may dial out"
        advice = next((view.caution for view in others if view.caution), usual)
        return [*versions, Finding("peers", "problem", f"none of the {len(others)} answers; {advice}")]
    blocked = ", ".join(str(peer) for peer, (reached, _) in answers.items() if not reached)
    if not addresses:
        reach = Finding("peers", "ok", "this agent only dials out, and peers answer it")
    elif blocked:
        advice = "open that port in the firewall or set `addresses` in lidc.toml; meanwhile we dial out"
        reach = Finding("peers", "warning", f"{blocked} cannot reach us at {', '.join(addresses)}; {advice}")
    else:
        reach = Finding("peers", "ok", f"{', '.join(map(str, answers))} can reach us")
    return [*versions, reach, _clock({peer: skew_s for peer, (_, skew_s) in answers.items()})]


async def _ask(admin: Session, peer: Principal) -> tuple[bool, float] | None:
    """Whether it reached us, and how far our clock is ahead of its own."""
    try:
        for _ in range(TRIES):
            answer = await admin.call_peer(peer, DIAL_BACK, Nothing())
            if answer.reached is not None:
                break
    except LidcError:
        return None
    return bool(answer.reached), max(-1e9, min(1e9, admin.host.now() - answer.now))


def _clock(skews_s: dict[Principal, float]) -> Finding:
    peer = max(skews_s, key=lambda peer: abs(skews_s[peer]))
    gap = format_duration(abs(skews_s[peer]))
    if abs(skews_s[peer]) < SKEW_WARNING_S:
        return Finding("clock", "ok", f"within {SKEW_WARNING_S}s of the peers'")
    text = (
        f"ours is {gap} {'ahead of' if skews_s[peer] > 0 else 'behind'} that of {peer}, and jobs are refused past "
        f"{format_duration(WINDOW_S)}; turn on NTP where it is wrong"
    )
    return Finding("clock", "problem" if abs(skews_s[peer]) > WINDOW_S else "warning", text)
