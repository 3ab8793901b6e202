"""Opens a file in Chromium, without a network."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

from harness import unavailable


@contextlib.contextmanager
def opened(path, width=1200, **options):
    """The page. At the end, it must have asked for nothing else, and raised no dialog or error."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        unavailable("Chromium is not installed; run tests/testbed/setup")
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options)
        trouble = []
        page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda message: trouble.append(message.text))
        page.goto(path.as_uri())
        yield page
        browser.close()
        assert not trouble
