"""Keeps the permits that other agents gave our users, to fall back on when a dataset's origin does not answer.

Only the origin knows which version of a dataset is the newest, and whether it has been withdrawn. So a saved permit
is used only if the user has chosen the version: by its number, or by pinning a copy.
"""

from collections.abc import Mapping
from dataclasses import replace

from lidc_agent.host.clock import Host
from lidc_agent.lake.access.permits import PERMIT_S, Right, check_permit
from lidc_agent.lake.access.withdrawals import Withdrawals
from lidc_agent.lake.store.permits import PermitStore
from lidc_agent.lake.store.pins import PinStore
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import Reference
from lidc_agent.trust.keyring import Keyring


class PermitCache:
    def __init__(
        self, store: PermitStore, pins: PinStore, withdrawals: Withdrawals, keyring: Keyring, host: Host
    ) -> None:
        # The permit that this returns may have expired or been withdrawn.
        self.latest = store.latest
        self.forget = store.remove
        self.has_any_of = store.has_any_of
        self._store = store
        self._pins = pins
        self._withdrawals = withdrawals
        self._keyring = keyring
        self._host = host

    def verify(self, wire: bytes) -> Right:
        return check_permit(wire, self._keyring, self._host.now())

    def add(self, rights: Mapping[Reference, Right]) -> None:
        if rights:
            self._store.add(rights)

    def is_valid(self, right: Right) -> bool:
        return not (right.has_expired(self._host.now()) or self._withdrawals.voids(right))

    def is_due_for_renewal(self, right: Right) -> bool:
        return right.has_expired(self._host.now() + PERMIT_S / 2)

    def fallback(self, reference: Reference, user: Principal) -> Right | None:
        name = DataName.parse(reference.name)
        if (version := name.version or self._pins.version(user, name)) is None:
            return None
        right = self.latest(Reference(str(replace(name, version=version)), reference.by_app), user)
        return right if right and self.is_valid(right) else None

    def tidy(self) -> None:
        self._store.remove_expired(self._host.now())
