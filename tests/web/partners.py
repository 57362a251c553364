"""Real agents whose partners answer differently. The org `home` offers nothing, and each partner offers sh."""

import time
from contextlib import contextmanager

from tests.processes import SHELL_APP, Sites, eventually

APPS = {
    "sh.toml": SHELL_APP,
    "align.toml": SHELL_APP.replace('name = "sh"', 'name = "align"\nversion = "2.1"'),
}


def closed_hours():
    """A day that is neither today nor tomorrow."""
    return time.strftime("%a", time.localtime(time.time() + 3 * 86400))


@contextmanager
def partners(root, **terms):
    """Each keyword is a partner with its [accept] table, or None if it has never allowed us."""
    with Sites(root) as sites:
        home = sites.org("home", apps={})
        key, others = home.json("info")["key"], {}
        for name, text in terms.items():
            others[name] = partner = sites.org(name, apps=APPS, start=False)
            if text is not None:
                (partner.dir / "policies" / "home.toml").write_text(
                    f'key = "{key}"\n[send]\n[accept]\n{text}\n'
                )
            partner.start().lidc("join", home.lidc("invite").stdout.strip())
            home.lidc("allow", name)
        expected = {f"{name}/main": text is not None for name, text in terms.items()}
        eventually(
            lambda: {peer["cluster"]: peer["takes_our_jobs"] for peer in home.json("peers")} == expected
        )
        yield {"home": home, **others}
