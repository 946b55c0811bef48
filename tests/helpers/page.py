"""Using the page as a person would."""

import pytest
from playwright.sync_api import expect

HOSTILE = "<img src=x onerror=alert(1)>"

only_chromium = pytest.mark.parametrize("browser", ["chromium"], indirect=True)
"""For a test that needs the DevTools protocol, to drop files or to slow the link."""


def opened(context, client, tab=None):
    page = context.new_page()
    page.goto(str(client.base_url))
    if tab:
        expect(page.locator("[aria-current=page]")).to_be_attached()
        go(page, tab)
    return page


def go(page, tab):
    page.locator(f"nav a[href='#{tab}']").click()


def press(within, name):
    within.get_by_role("button", name=name).last.click()


def answer(page, name):
    press(page.locator("dialog[open]").last, name)


def reply(page, text, button):
    page.locator("dialog[open] input").first.fill(text)
    answer(page, button)


def choose(page, files, button="Choose photos"):
    page.bring_to_front()  # Firefox gives no chooser to a page that lacks the focus
    with page.expect_file_chooser() as chooser:
        press(page, button)
    named = [at if isinstance(at, tuple) else ("a.png", "image/png", at) for at in files]
    chooser.value.set_files([{"name": a, "mimeType": b, "buffer": c} for a, b, c in named])


def teach(page, name, count):
    page.get_by_label("What is it called?").last.fill(name)
    press(page, f"Teach {count} photo")


def says(page, text, where="#outcomes"):
    expect(page.locator(where)).to_be_visible()
    expect(page.locator(where)).to_contain_text(text)


def hold(page, button, until):
    """Keep a button down until that has returned."""
    expect(button).to_be_enabled()
    button.hover()
    page.mouse.down()
    until()
    page.mouse.up()


def drag(page, picture, start, end):
    """Between two points, in shares of the picture."""
    picture.scroll_into_view_if_needed()
    box = picture.bounding_box()
    for (x, y), act in ((start, page.mouse.down), (end, page.mouse.up)):
        page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
        act()


def photos_of(client, **params):
    return client.get("/classes", params=params).json()["images"]


def asks_before_leaving(page):
    return not page.evaluate("dispatchEvent(new Event('beforeunload', {cancelable: true}))")
