"""The trust schema, which keys/schema.lvs links to."""

from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from lidc_agent.net.name import Name


@lru_cache(maxsize=4096)
def may_sign(name: Name, certificate: Name) -> bool:
    return bool(_checker().check(list(name), list(certificate)))


@cache
def _checker() -> Any:
    # Imported late: it takes a third of a second, and a client of its own agent never needs it.
    from ndn.app_support.light_versec import Checker, compile_lvs

    return Checker(compile_lvs(Path(__file__).with_name("schema.lvs").read_text()), {})
