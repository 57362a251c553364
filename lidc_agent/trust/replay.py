"""Refuses a signed request that is stale, or that has been seen before."""

from collections import Counter
from hashlib import sha256

from lidc_agent.net.packet import Signature
from lidc_agent.protocol.identity import Org
from lidc_agent.trust.chain import format_time
from lidc_agent.trust.keys import Untrusted

WINDOW_S = 300
# Bounds the memory that one org's requests can take, however many links they arrive on.
MAX_PER_MINUTE = 300_000


class Replayed(Untrusted):
    pass


class Replays:
    def __init__(self, restored_at: float = 0.0) -> None:
        self._minutes: dict[int, tuple[set[int], Counter[Org]]] = {}
        # A restore forgets the requests that were seen, so we refuse any that was signed before it.
        self.restored_at = restored_at

    def check(self, signature: Signature, org: Org, now: float, expires_at: int | None = None) -> None:
        signed_at = signature.time_s if expires_at is None else expires_at - WINDOW_S
        if signed_at is None:
            raise Untrusted("the request needs `expires_at` in its parameters, or a SignatureTime")
        if abs(signed_at - now) > WINDOW_S:
            raise Untrusted(
                f"the request was signed at {format_time(signed_at)}, and the clock here says "
                f"{format_time(now)}; if it is not an old request, one of the two clocks is wrong"
            )
        if signed_at < self.restored_at <= now:
            raise Untrusted(
                f"the request was signed before this agent was restored from a backup, at "
                f"{format_time(self.restored_at)}; sign it again, and if it is new, check the clock"
            )
        for minute in [minute for minute in self._minutes if (minute + 1) * 60 < now - WINDOW_S]:
            del self._minutes[minute]
        seen, counts = self._minutes.setdefault(int(signed_at // 60), (set(), Counter()))
        # We remember the signed bytes and not the signature, since anyone can turn an ECDSA signature into another.
        mark = int.from_bytes(sha256(signature.covered).digest()[:8])
        if mark in seen:
            raise Replayed("the request is a replay; sign it again")
        if counts[org] >= MAX_PER_MINUTE:
            raise Untrusted(
                f"{org.name} has made {MAX_PER_MINUTE:,} requests in a minute, which is the limit"
            )
        seen.add(mark)
        counts[org] += 1
