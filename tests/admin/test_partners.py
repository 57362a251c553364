from lidc_agent.admin import partners
from lidc_agent.matching.policyfile import read_policy
from tests.scenes import pair


async def test_a_direction_that_is_opened_again_has_the_rules_with_which_it_was_last_closed(world):
    a, b = await pair(world)
    org, path = b.agent.overlay.me.org, partners.policy_path(a.folder, "b")
    for terms, apps in (("apps = ['work']", ("work",)), ("", None)):
        await a.allow("b", f"[accept]\n{terms}")
        partners.allow(a.folder, org, partners.Allowance(accept=False))
        partners.allow(a.folder, org, partners.Allowance())
        assert read_policy(path, None).accept.gate.apps == apps
