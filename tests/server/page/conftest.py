"""Headless Chromium, and a real server whose model follows a script."""

import pytest
from playwright.sync_api import sync_playwright

import families
from browsing import unlock
from programs import find
from quickset_engine import Options
from quickset_server.config import Config
from servers import server_thread

QUIET = "--disable-gpu", "--disable-quic"  # Playwright itself turns background networking off


@pytest.fixture(scope="module")
def browser():
    program = find("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture(scope="module")
def server(browser, home, tmp_path_factory):
    model = families.write_family(tmp_path_factory.mktemp("model"), "hermes")
    options = Options(home=home, rows=4, context=400)
    with server_thread(Config(model=model, engine=options, api_key="sesame")) as client:
        yield client


@pytest.fixture
def locked(browser, server):
    """A page that may raise no error, break no rule of its policy and load nothing foreign."""
    context, faults = browser.new_context(permissions=["clipboard-read", "clipboard-write"]), []
    context.on("weberror", lambda fault: faults.append(fault.error.stack))
    context.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
    context.on("request", lambda sent: sent.url.startswith(server.url) or faults.append(sent))
    page, server.holds = context.new_page(), []
    policy = page.goto(server.url).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    server.script.write(*"ok", families.EOS)
    yield page
    context.close()
    server.script.before_pass = lambda: None
    for released in server.holds:
        released.set()
    assert not faults


@pytest.fixture
def page(locked):
    return unlock(locked)
