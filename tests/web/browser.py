"""Opens the dashboard as a user would."""

from playwright.sync_api import expect

expect.set_options(timeout=30_000)
LAPTOP, PHONE = {"width": 1360, "height": 820}, {"width": 390, "height": 844}


def link(site):
    return site.lidc("dashboard", "--no-browser").stdout.strip()


def open_as(page, api, view):
    page.add_init_script(f"sessionStorage.setItem('token', '{api.token}')")
    page.goto(f"{api.url}/#{view}")


def visit(page, view):
    page.evaluate("(view) => { location.hash = view; }", view)


def fact(within, label):
    return within.locator(f"dl > div:has(> dt:text-is('{label}')) > dd")


def confirm(page, action):
    page.locator("dialog").get_by_role("button", name=action, exact=True).click()


def photograph(page, folder, views):
    """Photograph each view in both sizes and colour schemes, and check that none is wider than its screen."""
    for number, view in enumerate(views):
        visit(page, view)
        page.reload()
        expect(page.locator("#pulse")).to_have_text("Live")
        expect(page.locator("main")).not_to_contain_text("Loading…")
        for device, size in (("laptop", LAPTOP), ("phone", PHONE)):
            page.set_viewport_size(size)
            for scheme in ("light", "dark"):
                page.emulate_media(color_scheme=scheme)
                page.evaluate(
                    "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
                )
                page.evaluate("scrollTo(0, 0)")
                clip = {"x": 0, "y": 0, "width": size["width"], "height": 2 * size["height"]}
                page.screenshot(path=folder / f"{number}-{device}-{scheme}.png", full_page=True, clip=clip)
            assert page.evaluate("document.documentElement.scrollWidth") == size["width"], view
