"""Real browsers for the console's tests."""

import shutil
from importlib.resources import files

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]
FIREFOX_PREFERENCES = {
    "app.update.enabled": False,
    "app.normandy.enabled": False,
    "browser.region.network.url": "",
    "browser.safebrowsing.downloads.remote.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.push.connection.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
}
NAMES = ("chromium", "firefox")


def launch(playwright, name):
    """Starts the system's own build of a browser, which resolves no host name."""
    program = shutil.which(name) or shutil.which(f"{name}-esr")
    assert program, f"{name} is not on PATH"
    if name == "chromium":
        return playwright.chromium.launch(executable_path=program, args=CHROMIUM_FLAGS)
    # This channel speaks WebDriver BiDi, so it needs no patched Firefox.
    return playwright.firefox.launch(
        channel="moz-firefox", executable_path=program, firefox_user_prefs=FIREFOX_PREFERENCES
    )


def sign_in(page, link):
    page.goto(link)
    page.get_by_role("button", name="Sign in").click()
    page.wait_for_url(link.partition("sign-in")[0])


def serious_faults(page):
    """What axe-core rates serious or critical on the page as it is now, one line for each element."""
    if not page.evaluate("'axe' in window"):
        page.evaluate((files("axe_playwright_python") / "axe.min.js").read_text() + ";0")
    violations = page.evaluate("axe.run({resultTypes: ['violations']}).then((found) => found.violations)")
    return [
        f"{rule['id']}: {node['html']}: {node['failureSummary']}"
        for rule in violations
        for node in rule["nodes"]
        if node["impact"] in ("serious", "critical")
    ]
