"""Sets an agent's folder up in the Helm chart's pod, before each start: `python -m lidc_agent.admin.pod`.

The keys live in a Secret, and are copied to memory. Settings, apps and policies come from the chart's values.
"""

import asyncio
import os
import sys
from base64 import b64decode, b64encode
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
import tomlkit

from lidc_agent.admin import init, membership
from lidc_agent.apps.catalog import shipped
from lidc_agent.backends.kubernetes.api import Api
from lidc_agent.backends.kubernetes.objects import Part, Secret, Service
from lidc_agent.backends.options import KubernetesOptions
from lidc_agent.errors import LidcError
from lidc_agent.folder.layout import Folder, make_private
from lidc_agent.host.clock import Host
from lidc_agent.net.address import join_address
from lidc_agent.net.sockets import TlsNetwork
from lidc_agent.trust.invitations import InvitationToken

CHART, KEYS, TOKEN = Path("/chart"), Path("/keys/private"), Path("/token/token")
BALANCER_TRIES = 150
USER = "admin"


class Values(Part, frozen=True):
    """The part of the chart's values that this program reads."""

    org: str
    cluster: str
    secret: str
    # The Service whose address is announced, if the settings give none.
    service: str
    pin_to_node: bool
    shipped_apps: list[str]
    settings: dict[str, Any]


async def set_up(folder: Folder, values: Values, api: Api) -> None:
    make_private(folder.root)
    make_private(KEYS)
    if not folder.keystore.folder.is_symlink():
        folder.keystore.folder.symlink_to(KEYS)
    saved = (await api.call("GET", api.path("secrets", values.secret), Secret)).data
    for name, content in saved.items():
        folder.storage.write(KEYS / name, b64decode(content))
    token = InvitationToken.parse(TOKEN.read_text()) if TOKEN.exists() else None
    if not folder.keystore.has("agent"):
        await _make_keys(folder, values, token, api)
    # The pod's memory volume survives a failed run of this program, and may hold keys that were not saved yet.
    if {path.name for path in KEYS.glob("[!.]*")} - set(saved):
        await _save_keys(values, api)
    _link(folder.apps, [*(p for p in shipped() if p.stem in values.shipped_apps), *CHART.glob("apps/*.toml")])
    _link(folder.policies, list(CHART.glob("policies/*.toml")))
    settings = values.settings
    if values.pin_to_node:
        settings["kubernetes"].setdefault("node", os.environ["NODE_NAME"])
    if "listen" in settings and "addresses" not in settings:
        settings["addresses"] = await _addresses(api, values.service)
    init.write_cluster_settings(folder, tomlkit.dumps(settings))
    if token:
        try:
            await _join(Folder(folder.root), token)
        except LidcError as error:
            if not (folder.root / "state/tls.pem").exists():
                raise
            print(f"the agent has run before, so it starts without joining: {error}")


async def _save_keys(values: Values, api: Api) -> None:
    data = {path.name: b64encode(path.read_bytes()).decode() for path in KEYS.glob("[!.]*")}
    await api.call("PATCH", api.path("secrets", values.secret), Part, {"data": data})


async def _make_keys(folder: Folder, values: Values, token: InvitationToken | None, api: Api) -> None:
    if (folder.root / "state/agent.db").exists() and not folder.keystore.key_path("agent").exists():
        raise LidcError(
            f"the state volume is an earlier agent's, but the Secret {values.secret} has no keys; "
            "restore the Secret, or delete that volume"
        )
    folder.settings_path.unlink(missing_ok=True)
    if token and token.kind == "cluster":
        for role in ("agent", "user", "issuer"):
            folder.keystore.ensure_key(role, Host())
        await _save_keys(values, api)  # The token is about to be spent on these keys.
        await _join(folder, token)
    elif values.org and values.cluster:
        init.create_org(folder, values.org, values.cluster, USER, init.Choices(), Host())
    else:
        raise LidcError("set the values `org` and `cluster`, or a `joinToken` from `lidc invite --cluster`")


async def _join(folder: Folder, token: InvitationToken) -> None:
    spent = folder.root / f".joined-{sha256(token.secret).hexdigest()[:16]}"
    if token.kind == "user":
        raise LidcError("`joinToken` invites a user; make one with `lidc invite` or `lidc invite --cluster`")
    if not spent.exists():
        inviter = await membership.join(folder, token, USER, init.Choices(), TlsNetwork(), Host())
        folder.storage.write(spent, b"")
        print(f"joined the overlay through {inviter}, whose org's key is {inviter.org.key}")


def _link(folder: Path, sources: list[Path]) -> None:
    """Replace the chart's symlinks. Files from `lidc allow` or `lidc apps add` stay, unless a link needs the name."""
    folder.mkdir(exist_ok=True)
    for path in [path for path in folder.iterdir() if path.is_symlink()]:
        path.unlink()
    for name, source in {source.name: source for source in sources}.items():
        if (folder / name).exists():
            (folder / name).replace(folder / f"{name}.replaced")
        (folder / name).symlink_to(source)


async def _addresses(api: Api, name: str) -> list[str]:
    for _ in range(BALANCER_TRIES):
        service = await api.call("GET", api.path("services", name), Service)
        [port] = service.spec.ports
        if service.spec.type == "NodePort":
            return [join_address(os.environ["NODE_IP"], port.node_port)]
        if ingress := service.status.load_balancer.ingress:
            return [join_address(way.hostname or way.ip, port.port) for way in ingress[:8]]
        await asyncio.sleep(2)
    raise LidcError(f"the Service {name} has got no address from a load balancer; set the value `addresses`")


async def main() -> None:
    api = Api(KubernetesOptions())
    try:
        await set_up(Folder(), msgspec.json.decode((CHART / "values.json").read_bytes(), type=Values), api)
    except LidcError as error:
        sys.exit(f"lidc: {error}")
    finally:
        await api.close()


if __name__ == "__main__":
    asyncio.run(main())
