"""Serves an app's definition to the admin of a partner who runs `lidc apps add`."""

from lidc_agent.agent.policies import Policies
from lidc_agent.errors import LidcError
from lidc_agent.folder.catalog import Catalog
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol import admin
from lidc_agent.rpc.callee import Asked


def serve_app_definitions(rpc: Rpc, catalog: Catalog, policies: Policies) -> None:
    async def define(asked: Asked[admin.OfApp]) -> admin.Definition:
        policy = policies()(asked.by.org)
        if not (policy.send or policy.accept):
            raise LidcError(f"{rpc.me} shows its apps' commands only to orgs that its admin has allowed")
        for app in catalog.apps:
            if app.offer.digest == asked.body.digest:
                return admin.Definition(app.definition())
        raise LidcError(f"{rpc.me} no longer offers that app")

    rpc.serve(admin.DEFINE, define)
