"""Chromium, with every script error and every request noted."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests import live


@contextmanager
def chromium(program=None):
    """The headless shell has the same engine, and spends no CPU on windows that nobody sees."""
    program = program or shutil.which("chromium-headless-shell") or shutil.which("chromium")
    live.need(program or "chromium-headless-shell", "install Debian's")
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=flags)
        expect.set_options(timeout=1000 * live.PATIENCE)
        yield browser
        browser.close()


@contextmanager
def tab(browser, server, **options):
    """It must end with no script error, and with no request made of another server."""
    url, faults = (server.state / "url").read_text().strip(), []
    context = browser.new_context(base_url=url, **options)
    context.set_default_timeout(1000 * live.PATIENCE)
    context.on("request", lambda r: r.url.startswith(f"{url}/") or faults.append(r.url))
    context.on("weberror", lambda error: faults.append(error.error.stack))
    # A refusal that the page goes on to explain is no fault.
    expected = "Failed to load resource"
    context.on(
        "console", lambda m: m.type != "error" or expected in m.text or faults.append(m.text)
    )
    try:
        yield context.new_page()
    finally:
        context.close()
    assert faults == []
