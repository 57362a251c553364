"""The steps that keys/README.md gives for stolen keys work, and leave the thief with nothing."""

import shutil

import pytest

from lidc_agent.admin.membership import stored_view
from lidc_agent.folder.layout import Folder
from lidc_agent.host.clock import Host
from lidc_agent.trust.keys import Untrusted
from lidc_agent.trust.keystore import Keystore
from tests.docs.pages import blocks, filled, shell
from tests.processes import SHELL_APP, eventually


def test_after_a_theft_the_new_cluster_works_with_its_partner_and_no_stolen_key_counts(sites, tmp_path):
    old, partner = (sites.org(name, apps={"sh.toml": SHELL_APP}) for name in ("old", "partner"))
    sites.connect(old, partner)
    stolen = Keystore(shutil.copytree(old.dir / "keys", tmp_path / "stolen"), Folder(old.dir).storage)
    new, (replace, revoke) = sites.folder("new"), blocks("../keys/README", "sh")

    shell(old, filled(replace, {'hpc2)"': f'hpc2)" --listen {sites.address()}'}))
    new.start()
    assert (
        new.json("run", "sh", "script=true", "--require", 'TARGET.Org == "partner"')["state"] == "Completed"
    )
    shell(old, filled(revoke, {"--cluster hpc": "--cluster main"}))
    old.stop()

    host = Host()
    eventually(lambda: stored_view(Folder(partner.dir), host).revocations.against(stolen.identity("agent")))
    chains = [stolen.identity(role).certs for role in ("agent", "user")]
    stolen.key_path("issuer").unlink()
    chains.append(stolen.certify("issuer", "other", stolen.ensure_key("issuer", host).public, host.now()))
    for chain in chains:
        with pytest.raises(Untrusted, match=r"was revoked|has replaced"):
            stored_view(Folder(partner.dir), host).keyring.member(chain, host.now())
    ada = sites.folder("ada")
    ada.lidc("join", new.lidc("invite", "--user", "ada").stdout.strip())
    for user in (new, ada):
        job = user.json("run", "sh", "script=true", "--require", 'TARGET.Org == "partner"')
        assert job["cluster"] == "partner/main"
    new.lidc("keys", "issue", "--root", "uni-a-root.key")
