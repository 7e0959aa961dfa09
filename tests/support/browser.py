"""Headless Chromium. Import the fixtures: `from support.browser import chromium, open_page`."""

import os
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from .processes import PATIENCE_S

DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 375, "height": 740}
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def chromium(program):
    """For one module, since Playwright keeps an event loop running in this thread."""
    expect.set_options(timeout=1000 * PATIENCE_S)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)
        yield browser
        browser.close()


@pytest.fixture
def open_page(chromium):
    """Opens an address. The test fails if the page throws, breaks its content policy or asks elsewhere."""
    contexts, faults = [], []

    def open_page(url, viewport=DESKTOP, **options):
        contexts.append(chromium.new_context(viewport=viewport, has_touch=viewport is PHONE, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(1000 * PATIENCE_S)
        own = ("data:", "blob:", url if url.startswith("file:") else "/".join(url.split("/")[:3]) + "/")
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
        page.goto(url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults


def fits_its_width(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def keep_picture(page, name):
    """Into the folder that FEDLING_SCREENSHOTS names, if any."""
    if folder := os.environ.get("FEDLING_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)
