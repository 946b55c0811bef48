"""Headless Chromium and Firefox, at a phone's size and with their made-up cameras."""

import pytest
from helpers.marks import CHROMIUM, FIREFOX
from helpers.serving import png_files, serving
from playwright.sync_api import expect, sync_playwright

WIDTH = 360
CHROMIUM_CAMERA = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
FIREFOX_CAMERA = {"media.navigator.streams.fake": True, "media.navigator.permission.disabled": True}


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    if not (program := CHROMIUM if request.param == "chromium" else FIREFOX):
        pytest.skip(f"needs {request.param} on the PATH or in ${request.param.upper()}")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        if request.param == "chromium":
            browser = playwright.chromium.launch(executable_path=program, args=CHROMIUM_CAMERA)
        else:  # this channel drives Firefox as Mozilla builds it
            browser = playwright.firefox.launch(
                channel="moz-firefox", executable_path=program, firefox_user_prefs=FIREFOX_CAMERA
            )
        yield browser
        browser.close()


@pytest.fixture
def context(browser):
    with browser.new_context(viewport={"width": WIDTH, "height": 740}) as context:
        errors, places = [], set()
        context.on("weberror", lambda each: errors.append(each.error))
        context.on("request", lambda request: places.add(request.url.split("/")[2].split(":")[0]))
        yield context
        # A plain Error is a refusal that the page tells. Any other kind is a fault of its own.
        faults = [each for each in errors if each.name != "Error"]
        assert (faults, places) == ([], {"127.0.0.1"})
        for page in context.pages:
            overflow = "(all) => all.some((each) => each.scrollWidth > each.clientWidth)"
            assert not page.locator("html, main").evaluate_all(overflow)


@pytest.fixture
def client(path, backbone):
    """Of a server that knows Garlic and Cucumber."""
    with serving(path, backbone) as client:
        client.teach(png_files(1, 12) + png_files(2, 12), ["Garlic"] * 12 + ["Cucumber"] * 12)
        yield client
