"""`lidc revoke` and `lidc keys`. They work on the folder, whether or not its agent is running."""

from contextlib import closing
from pathlib import Path

from lidc_agent.admin.membership import stored_view
from lidc_agent.errors import LidcError, suggestion
from lidc_agent.folder.layout import Folder
from lidc_agent.host.audit import Audit
from lidc_agent.host.clock import Host
from lidc_agent.overlay.records import declare
from lidc_agent.overlay.store import RecordStore
from lidc_agent.overlay.view import View
from lidc_agent.protocol.gossip import Rotation
from lidc_agent.protocol.identity import MAX_CHAIN, Principal, check_label
from lidc_agent.trust.bearers import Bearers
from lidc_agent.trust.certificate import issue
from lidc_agent.trust.chain import Credential, Identity, verify_chain
from lidc_agent.trust.invitations import Invitations
from lidc_agent.trust.keys import PrivateKey
from lidc_agent.trust.keystore import read_key


def issuer_of(folder: Folder, view: View) -> Credential:
    me = folder.keystore.identity("agent").principal
    if not folder.keystore.has("issuer"):
        raise LidcError(
            f"{me} has no issuing key; do this at another of {me.org.name}'s agents, or see `lidc keys issue`"
        )
    issuer = folder.keystore.credential("issuer")
    if cause := view.revocations.against(issuer.identity):
        raise LidcError(f"this agent's issuing key is no longer trusted: {cause}")
    return issuer


def revoke_user(folder: Folder, name: str, host: Host, force: bool = False) -> None:
    """With `force`, even a name that this agent does not know. Another of our agents may have certified it."""
    view = stored_view(folder, host)
    keystore = folder.keystore
    name = name.removesuffix(f"@{view.org.name}")
    if "@" in name:
        raise LidcError(
            f"only our own users can be revoked; to bar a partner's, run `lidc deny {name[:130]}`"
        )
    user = Principal(view.org, "user", check_label(name, "a user"))
    with closing(folder.database()) as database:
        invitations = Invitations(database, host)
        known = {
            identity.principal.name
            for identity in invitations.all_issued()
            if identity.principal.role == "user"
        }
        known |= {bearer.token.user for bearer in Bearers(database, host).of(None)}
        known |= invitations.invited("user")
        known |= {keystore.identity("user").principal.name} if keystore.has("user") else set()
        if user.name not in known and (other := [k for k in known if k.lower() == user.name.lower()]):
            raise LidcError(f"a user's name is taken as it is written.{suggestion(user.name, other)}")
        if not (user.name in known or force):
            raise LidcError(
                f"this agent has never certified a user {name}. To bar a partner's user, run `lidc deny {name}@ORG`. "
                f"If another cluster of {view.org.name} certified that name, add --force"
            )
        invitations.withdraw("user", user.name)
    keep_record(
        folder, view, declare(issuer_of(folder, view), view.revocations.revocation_of(user, host.now())), host
    )
    if keystore.has("user") and (first := keystore.identity("user")).principal == user:
        # The admin revokes their own name, as after losing a laptop. The key in this folder was not lost.
        start = view.revocations.earliest_start(user, host.now())
        keystore.save_chain(
            "user", keystore.certify("user", user.name, first.key, host.now(), start, first.chain[0].mark)
        )


def revoke_cluster(folder: Folder, name: str, host: Host) -> list[Principal]:
    """Revoke a cluster. Return our other clusters that it had certified, which are revoked with it."""
    view = stored_view(folder, host)
    issuer = issuer_of(folder, view)
    me = folder.keystore.identity("agent")
    cluster = Principal(view.org, "agent", check_label(name.removeprefix(f"{view.org.name}/"), "a cluster"))
    ours = {
        peer: found.identity
        for peer, found in view.clusters.items()
        if peer.org == view.org and not view.revocations.against(found.identity)
    }
    if cluster == me.principal:
        raise LidcError(f"{cluster} is this very cluster; revoke it from another, or use `lidc leave`")
    if me.chain[1].subject.name == cluster.name:
        raise LidcError(
            f"this agent is still certified by {cluster}; start it once, so that it certifies itself"
        )
    with closing(folder.database()) as database:
        invitations = Invitations(database, host)
        known = {*ours, *(i.principal for i in invitations.all_issued() if i.principal.role == "agent")}
        if cluster not in known:
            raise LidcError(
                f"there is no cluster {cluster}; ours are {', '.join(sorted(p.name for p in known))}"
            )
        invitations.withdraw("cluster", cluster.name)
    keep_record(folder, view, declare(issuer, view.revocations.revocation_of(cluster, host.now())), host)
    return [peer for peer, identity in ours.items() if peer != cluster and view.revocations.against(identity)]


def make_issuer(folder: Folder, root_file: Path | None, host: Host) -> Identity:
    view = stored_view(folder, host)
    issuer = _issuer_under(_root(folder, view, root_file), folder, view, host)
    folder.keystore.save_chain("issuer", issuer.identity.certs)
    with closing(folder.database()) as database:
        Audit(database, host).record("certified", issuer.principal, "as an issuer, by the root")
    return issuer.identity


def rotate(folder: Folder, root_file: Path | None, host: Host) -> list[str]:
    """Replace the root key in its file. Returns the clusters whose issuers stay good. Safe to run again if cut off."""
    view = stored_view(folder, host)
    keystore = folder.keystore
    if root_file is None and keystore.folder.is_symlink():
        raise LidcError(
            "the keys here are a copy, as in a pod, so a new root would be lost; give --root FILE"
        )
    path = root_file or keystore.key_path("root")
    temporary = path.with_name(f"{path.name}.new")
    present = view.revocations.root(view.org)
    ours = {
        p.name: c for p, c in view.clusters.items() if p.org == view.org and not (c.barred or c.profile.left)
    }
    if not (temporary.exists() and present and read_key(temporary).public.der == present.key.der):
        old = _root(folder, view, root_file)
        key = PrivateKey.generate(host)
        if len(old.identity.certs) + 3 > MAX_CHAIN:
            raise LidcError(f"an org's root can be replaced {MAX_CHAIN - 3} times, and ours has been")
        folder.storage.write(temporary, key.to_pem())
        certificate = issue(old.principal, key.public, old.key, old.identity.chain[0], host.now())
        root = Credential(verify_chain((certificate, *old.identity.certs)), key)
        issuer = _issuer_under(root, folder, view, host)
        with closing(folder.database()) as database:
            issued = [i for i in Invitations(database, host).all_issued() if not view.revocations.against(i)]
        chains = [issuer.identity, keystore.identity("agent"), *issued, *(c.identity for c in ours.values())]
        kept = {
            c.key.fingerprint for identity in chains for c in identity.chain if c.subject.role == "issuer"
        }
        kept |= {cluster.profile.issuer for cluster in ours.values() if cluster.profile.issuer}
        keep_record(folder, view, declare(issuer, Rotation(tuple(sorted(kept)))), host)
        keystore.save_chain("issuer", issuer.identity.certs)
        present = root.identity
    if root_file is None:
        keystore.save_chain("root", present.certs)
    temporary.replace(path)
    folder.storage.sync(path.parent)
    return sorted({*ours, keystore.identity("agent").principal.name})


def _root(folder: Folder, view: View, root_file: Path | None) -> Credential:
    path = root_file or folder.keystore.key_path("root")
    if root_file is None and not path.exists():
        raise LidcError("the org's root key is not in this folder; give --root FILE")
    present = view.revocations.root(view.org) or verify_chain(folder.keystore.identity("agent").certs[2:])
    if (key := read_key(path)).public.der != present.key.der:
        raise LidcError(f"{path} is not the present root key of {view.org.name}")
    return Credential(present, key)


def _issuer_under(root: Credential, folder: Folder, view: View, host: Host) -> Credential:
    me = folder.keystore.identity("agent").principal
    key = folder.keystore.ensure_key("issuer", host)
    subject = Principal(view.org, "issuer", me.name)
    start = view.revocations.earliest_start(me, host.now())
    certificate = issue(subject, key.public, root.key, root.identity.chain[0], host.now(), start)
    return Credential(verify_chain((certificate, *root.identity.certs)), key)


def keep_record(folder: Folder, view: View, wire: bytes, host: Host) -> None:
    record = view.accept(wire, host.now())
    assert record
    with closing(folder.database()) as database:
        (archive := RecordStore(database, host)).save([record])
        archive.flush()
