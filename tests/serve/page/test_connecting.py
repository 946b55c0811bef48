"""The page itself: its tabs, the token, a device that is away, and older browsers."""

import pytest
from helpers.loopback import until
from helpers.page import (
    answer,
    asks_before_leaving,
    choose,
    go,
    only_chromium,
    opened,
    press,
    reply,
    says,
    teach,
)
from helpers.serving import png_files, serving
from playwright.sync_api import expect

from everlearn.serve import served


def test_a_stop_is_shown_and_a_task_is_followed_through_a_restart(context, backbone, path, gate):
    with serving(path, backbone) as client:
        page = opened(context, client, "teach")
        choose(page, png_files(4))
        teach(page, "Fig", 3)
        says(page, "photos of “Fig”", "#activity")
    says(page, "does not answer", "#connection")
    gate.set()
    with serving(path, backbone, port=client.base_url.port):
        says(page, "Learned “Fig”")
        expect(page.locator("#connection")).to_be_hidden()
        go(page, "recognise")
        choose(page, png_files(4, 1), "Choose photo")
        expect(page.locator("#answer")).to_be_visible()
    expect(page.locator("#answer")).to_be_hidden()
    go(page, "known")
    press(page, "Forget Fig")
    answer(page, "Forget")
    says(page, "has not said yet")
    with serving(path, backbone, port=client.base_url.port):
        says(page, "Forgot “Fig”")
        expect(page.locator("#notices .failure:visible")).to_have_count(0)


def test_a_list_that_did_not_load_and_a_damaged_file_are_told(context, client, path, monkeypatch):
    monkeypatch.setattr(served, "RETRY_SECONDS", 0)
    page = context.new_page()
    page.route("**/classes", lambda route: route.abort())
    page.goto(f"{client.base_url}/#known")
    says(page, "The list has not loaded.", "#listing")
    page.unroute("**/classes")
    expect(page.locator("#classes > li")).to_have_count(2)
    whole = path.read_bytes()
    path.write_bytes(whole[:-1])
    says(page, "is damaged", "#connection")
    path.write_bytes(whole)
    expect(page.locator("#connection")).to_be_hidden()


def test_back_returns_to_the_tab_before_and_notices_cover_nothing(context, client):
    page = opened(context, client, "teach")
    go(page, "known")
    press(page, "Forget Garlic")
    answer(page, "Forget")
    says(page, "Forgot")
    for width in (1200, 360):
        page.set_viewport_size({"width": width, "height": 600})
        main, notices = (page.locator(part).bounding_box() for part in ("main", "#notices"))
        assert main["y"] + main["height"] <= notices["y"] + 1
    for tab in ("teach", "recognise"):
        page.evaluate("history.back()")
        expect(page.locator(f"#{tab}")).to_be_visible()


def test_photos_that_were_stored_reach_the_device_from_safari_26(context, client):
    context.add_init_script("""
      const stored = new WeakSet();
      const { get } = Object.getOwnPropertyDescriptor(IDBRequest.prototype, "result");
      Object.defineProperty(IDBRequest.prototype, "result", {
        get() {
          const result = get.call(this);
          for (const each of [result].flat()) if (each?.file) stored.add(each.file);
          return result;
        },
      });
      const [spoilt, { append }, send] = [new WeakSet(), FormData.prototype, fetch];
      FormData.prototype.append = function (...given) {
        if (stored.has(given[1])) spoilt.add(this);
        append.apply(this, given);
      };
      window.fetch = (path, options) => {
        const empty = spoilt.has(options.body) || stored.has(options.body);
        return send(path, empty ? { ...options, body: "" } : options);
      };
    """)
    page = opened(context, client, "teach")
    choose(page, [*png_files(4, 3), b"broken"])
    expect(page.locator("#lessons .pictures li")).to_have_count(4)
    until(lambda: not asks_before_leaving(page))
    page.reload()
    teach(page, "Fig", 4)
    says(page, "Learned “Fig”, which is new, from 3 photos.")
    says(page, "a.png: not an image")


def test_it_does_without_what_came_after_safari_15_4(context, client, gate):
    context.add_init_script("""
      delete AbortSignal.timeout;
      delete AbortSignal.any;
      delete HTMLElement.prototype.inert;
      delete Promise.withResolvers;
      for (const name of ["toSorted", "toReversed", "findLast", "at"]) delete Array.prototype[name];
    """)
    page = opened(context, client, "teach")
    choose(page, png_files(4, 3))
    teach(page, "Fig", 3)
    expect(page.locator("#lessons form")).to_have_css("pointer-events", "none")
    gate.set()
    says(page, "Learned “Fig”")
    go(page, "known")
    press(page, "Rename Fig")
    reply(page, "Date", "Rename")
    says(page, "It is now “Date”.")


@only_chromium
def test_a_device_that_never_answers_is_given_up_on(context, client):
    page = context.new_page()
    page.clock.install()
    page.route("**/health", lambda route: None)
    with page.expect_request("**/health"):
        page.goto(str(client.base_url))
    page.clock.fast_forward(11_000)
    says(page, "does not answer", "#connection")
    page.unroute_all()


@only_chromium
@pytest.mark.parametrize(
    "lacked", ["window.HTMLDialogElement", "window.BroadcastChannel", "Element.prototype.ariaLabel"]
)
def test_a_browser_that_is_too_old_is_told_so(context, client, lacked):
    context.add_init_script(f"delete {lacked}")
    page = opened(context, client)
    expect(page.get_by_text("too old")).to_be_visible()
    expect(page.locator("#connection")).to_be_hidden()
    expect(page.get_by_role("button")).to_have_count(0)


def test_a_wrong_token_is_said_to_be_wrong(context, backbone, path):
    token = "0123456789abcdef"
    with serving(path, backbone, token) as client:
        page = opened(context, client)
        for typed, told in (("wrong", "needs its access token"), (token, "token is wrong")):
            says(page, told, "#unlock")
            page.get_by_placeholder("Access token").fill(typed)
            press(page, "Unlock")
        expect(page.locator("#teach")).to_be_visible()
        page.evaluate("localStorage.clear(); sessionStorage.clear()")
        page.goto(f"{client.base_url}/index.html#token={token}\N{ZERO WIDTH SPACE}")
        expect(page.locator("#teach")).to_be_visible()
        assert token not in page.url
        page.goto(f"{client.base_url}/#token=wrong")
        expect(page.locator("#teach")).to_be_visible()
        assert page.evaluate("localStorage.token") == token


def test_an_outdated_token_is_asked_for_and_then_the_change_is_made(context, backbone, model):
    token = "0123456789abcdef"
    with serving(model, backbone, token) as client:
        page = context.new_page()
        page.goto(f"{client.base_url}/#token={token}")
        expect(page.locator("#recognise")).to_be_visible()
        go(page, "known")
        press(page, "Forget red")
        confirm = page.locator("dialog[open] .main")
        confirm.evaluate("(button) => { localStorage.token = 'outdated'; button.click() }")
        says(page, "token has changed", "#unlock")
        expect(page.get_by_label("Access token", exact=True)).to_be_focused()
        expect(page.locator("#notices")).not_to_contain_text("answer")
        page.get_by_placeholder("Access token").fill(token)
        press(page, "Unlock")
        says(page, "Forgot “red”")
