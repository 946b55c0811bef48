"""The page in headless Chromium, at a phone's size and with its made-up camera."""

import io
import re
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from helpers.loopback import until
from helpers.marks import (
    CHROMIUM,
    needs_chromium,
)
from helpers.pictures import tinted
from helpers.serving import png_files, serving
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from everlearn import Learner
from everlearn.core import learn as learning
from everlearn.serve import served
from everlearn.stats.head import StatisticsHead

CAMERA = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
HOSTILE = "<img src=x onerror=alert(1)>"
WIDTH = 360

pytestmark = needs_chromium


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=CAMERA)


@pytest.fixture
def context(browser):
    with browser.new_context(viewport={"width": WIDTH, "height": 740}) as context:
        errors, places = [], set()
        context.on("weberror", lambda each: errors.append(each.error))
        context.on("request", lambda request: places.add(request.url.split("/")[2].split(":")[0]))
        yield context
        assert (errors, places) == ([], {"127.0.0.1"})
        for page in context.pages:
            assert page.evaluate("document.documentElement.scrollWidth") <= WIDTH


@pytest.fixture
def client(path, backbone):
    """Of a server that knows Garlic and Cucumber."""
    with serving(path, backbone) as client:
        client.teach(png_files(1, 12) + png_files(2, 12), ["Garlic"] * 12 + ["Cucumber"] * 12)
        yield client


@pytest.fixture
def gate(monkeypatch):
    """Holds each task after its first image until it is set."""
    gate, learn = threading.Event(), learning.learn_task

    def held(*given, progress, **options):
        def step(*state):
            progress(*state)
            while not gate.wait(0.05):
                progress(*state)

        return learn(*given, progress=step, **options)

    monkeypatch.setattr(learning, "learn_task", held)
    yield gate
    gate.set()


def opened(context, client, tab=None):
    page = context.new_page()
    page.goto(str(client.base_url))
    if tab:
        expect(page.locator("[aria-current=true]")).to_be_attached()
        page.locator(f"[data-show={tab}]").click()
    return page


def press(page, name):
    page.get_by_role("button", name=name).last.click()


def answer(page, name):
    page.locator("dialog[open]").get_by_role("button", name=name).last.click()


def reply(page, text, button):
    page.locator("dialog[open] input").first.fill(text)
    answer(page, button)


def choose(page, files, button="Choose photos"):
    with page.expect_file_chooser() as chooser:
        press(page, button)
    named = [at if isinstance(at, tuple) else ("a.png", "image/png", at) for at in files]
    chooser.value.set_files([{"name": a, "mimeType": b, "buffer": c} for a, b, c in named])


def teach(page, name, count):
    page.get_by_label("What is it called?").fill(name)
    press(page, f"Teach {count} photo")


def says(page, text, where="#outcome"):
    expect(page.locator(where)).to_be_visible()
    expect(page.locator(where)).to_contain_text(text)


def photos_of(client):
    return client.get("/classes").json()["images"]


@contextmanager
def slow_link(page):
    session = page.context.new_cdp_session(page)
    link = {"offline": False, "latency": 100, "downloadThroughput": -1, "uploadThroughput": 2000}
    session.send("Network.enable")
    session.send("Network.emulateNetworkConditions", link)
    yield
    session.send("Network.emulateNetworkConditions", link | {"latency": 0, "uploadThroughput": -1})


@contextmanager
def slow_storage(page):
    """Keeps the browser's store of photos busy, so that the page's own writes have to wait."""
    page.evaluate("""new Promise((held) => {
      indexedDB.open("everlearn").onsuccess = ({ target }) => {
        const store = target.result.transaction("photos", "readwrite").objectStore("photos");
        const hold = () => window.released || (store.count().onsuccess = hold);
        hold();
        held();
      };
    })""")
    yield
    page.evaluate("window.released = true")


def asks_before_leaving(page):
    return not page.evaluate("dispatchEvent(new Event('beforeunload', {cancelable: true}))")


def test_from_nothing_to_teaching_recognising_correcting_and_tidying(
    context, backbone, path, monkeypatch
):
    with serving(path, backbone) as client:
        page = opened(context, client)
        label = page.locator("#label")
        choose(page, [*png_files(1, 12), ("clip.mp4", "video/mp4", b"x"), b"broken", b"removed"])
        says(page, "Left out clip.mp4", "#warning")
        page.get_by_title("Remove", exact=True).last.click()
        teach(page, "plum", 13)
        says(page, "Learned “plum”, which is new, from 12 photos.", "#message")
        says(page, "Could not read a.png.", "#warning")
        choose(page, png_files(2, 12))
        teach(page, HOSTILE, 12)
        says(page, f"Learned “{HOSTILE}”")

        press(page, "Recognise")
        choose(page, png_files(1, 1), "Choose photo")
        expect(label).to_have_text("plum")
        says(page, "sure, if it is one of the 2 things taught", "#detail")
        expect(page.locator("#patches")).to_be_visible()
        # So that the next picture is unknown, whatever this miniature backbone makes of it.
        monkeypatch.setattr(StatisticsHead, "threshold", 2)
        choose(page, png_files(4, 1), "Choose photo")
        expect(label).to_have_text("Unknown")
        monkeypatch.undo()
        press(page, "Something else")
        reply(page, "constructor", "Teach")
        answer(page, "Add “constructor” as new")
        expect(label).to_have_text("constructor")
        says(page, "Too few photos to rely on: add 9 more.", "#warning")
        expect(page.locator("#top button")).to_have_count(3)
        press(page, "Teach it as plum")
        says(page, "It was just taught as “constructor”", "dialog")
        answer(page, "Cancel")
        press(page, "Teach it as constructor")
        says(page, "taught these photos before")
        choose(page, png_files(4, 1), "Choose photo")
        expect(page.locator("#answer")).to_be_visible()
        press(page, "Teach it as plum")
        says(page, "1 photo had been taught as “constructor”", "#warning")
        says(page, "Learned more of “plum” from 1 photo.")

        press(page, "Known (3)")
        press(page, f"Rename {HOSTILE}")
        reply(page, "pear", "Rename")
        says(page, "It is now “pear”.")
        press(page, "Forget constructor")
        answer(page, "Forget")
        expect(page.locator("#classes li")).to_have_count(2)
        expect(label).to_have_text(re.compile("plum|Unknown"))
        press(page, "Undo forgetting constructor")
        answer(page, "Undo")
        expect(page.locator("#classes li")).to_have_count(3)
    assert Learner.load(path).info().images == {"plum": 13, "pear": 12, "constructor": 1}


def test_an_undo_takes_back_only_what_its_question_named(context, client):
    client.post("/rename", json={"old": "Garlic", "new": "Lemon"})
    page = opened(context, client, "known")
    press(page, "Undo renaming Garlic to Lemon")
    client.teach(png_files(4) + png_files(2, 2, seed=1), ["Fig"] * 3 + ["Cucumber"] * 2)
    expect(page.locator("#count")).to_have_text("(3)")
    answer(page, "Undo")
    says(page, "changed meanwhile", "#failure")
    assert photos_of(client) == {"Lemon": 12, "Cucumber": 14, "Fig": 3}
    press(page, "Undo teaching")
    says(page, "2 of the 14 photos of “Cucumber”, “Fig” with its 3 photos", "dialog")
    answer(page, "Undo")
    says(page, "Took back")
    assert photos_of(client) == {"Lemon": 12, "Cucumber": 12}


def test_each_of_two_pages_follows_and_cancels_its_own_task(context, client, gate):
    theirs, mine = opened(context, client, "teach"), opened(context, client, "teach")
    choose(theirs, png_files(4))
    teach(theirs, "Fig", 3)
    says(mine, "sent from elsewhere", "#others")
    choose(mine, png_files(5))
    teach(mine, "Leek", 3)
    for _ in range(2):
        says(mine, "“Leek” is waiting for its turn", "#activity")
        mine.reload()
    press(mine, "Cancel")
    says(mine, "Cancelled. “Leek” was not learned.")
    theirs.goto("about:blank")
    gate.set()
    until(lambda: "Fig" in client.classes())
    theirs.goto(str(client.base_url))
    says(theirs, "Learned “Fig”")
    expect(theirs.locator("#photos li")).to_have_count(0)
    expect(mine.locator("#photos li")).to_have_count(3)
    assert client.classes() == ["Garlic", "Cucumber", "Fig"]


def test_on_a_slow_link_a_cancel_holds_and_a_reload_sends_again(context, client):
    page = opened(context, client, "teach")
    choose(page, png_files(4, 10))
    with slow_link(page):
        teach(page, "Fig", 10)
        says(page, "Sending the photos", "#activity")
        press(page, "Cancel")
        says(page, "Cancelled")
        press(page, "Teach 10 photos")
        says(page, "Sending the photos", "#activity")
        assert client.classes() == ["Garlic", "Cucumber"]
    page.reload()
    says(page, "Learned “Fig”, which is new, from 10 photos.")


def test_a_cancel_that_comes_too_late_says_so(context, client):
    page, answers = opened(context, client, "teach"), []
    page.route("**/learn", lambda route: answers.append(route))  # its answer never comes
    choose(page, png_files(4))
    teach(page, "Fig", 3)
    says(page, "Sending the photos", "#activity")
    own = page.evaluate("JSON.parse(sessionStorage.task).id")
    client.ended(client.start(png_files(4), "Fig", id=own))
    press(page, "Cancel")
    says(page, "It was too late to cancel.", "#warning")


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
        press(page, "Recognise")
        choose(page, png_files(4, 1), "Choose photo")
        expect(page.locator("#answer")).to_be_visible()
    expect(page.locator("#answer")).to_be_hidden()
    press(page, "Known")
    press(page, "Forget Fig")
    answer(page, "Forget")
    says(page, "did not answer", "#failure")
    with serving(path, backbone, port=client.base_url.port):
        says(page, "that change was not made", "#warning")
        expect(page.locator("#notices .failure:visible")).to_have_count(0)


def test_a_list_that_did_not_load_and_a_damaged_file_are_told(context, client, path, monkeypatch):
    monkeypatch.setattr(served, "RETRY_SECONDS", 0)
    page = context.new_page()
    page.route("**/classes", lambda route: route.abort())
    page.goto(str(client.base_url))
    press(page, "Known")
    says(page, "The list has not loaded.", "#listing")
    page.unroute("**/classes")
    expect(page.locator("#classes li")).to_have_count(2)
    whole = path.read_bytes()
    path.write_bytes(whole[:-1])
    says(page, "is damaged", "#connection")
    path.write_bytes(whole)
    expect(page.locator("#connection")).to_be_hidden()


def test_a_slip_in_a_name_makes_no_twin_and_two_classes_can_be_joined(context, client):
    page = opened(context, client, "recognise")
    choose(page, png_files(2, 1, seed=1), "Choose photo")
    press(page, "Something else")
    reply(page, "Cucumbr", "Teach")
    answer(page, "It is “Cucumber”")
    says(page, "Learned more of “Cucumber”")

    client.teach(png_files(4), "Screw 1-12")
    page.locator("[data-show=teach]").click()
    choose(page, png_files(5))
    page.get_by_label("What is it called?").fill("gar")
    says(page, "“gar” is a new name.", "#standing")
    press(page, "Garlic")
    says(page, "is known, from 12 photos", "#standing")
    teach(page, "Screw 11-2", 3)
    answer(page, "Add “Screw 11-2” as new")
    says(page, "Learned “Screw 11-2”, which is new")

    press(page, "Known")
    press(page, "Rename Screw 1-12")
    reply(page, "\u200b", "Rename")
    says(page, "nothing that can be seen", "dialog .failure")
    expect(page.locator("dialog input")).to_have_value("\u200b")
    reply(page, "garlic", "Rename")
    answer(page, "Join it to “Garlic”")
    says(page, "is now part of “Garlic”")
    assert photos_of(client) == {"Garlic": 15, "Cucumber": 13, "Screw 11-2": 3}


def test_a_double_tap_forgets_nothing_and_the_promise_of_an_undo_ends(context, client):
    page = opened(context, client, "known")
    press(page, "Forget Garlic")
    place = page.locator("dialog .main").bounding_box()
    answer(page, "Cancel")
    # The worst case: the second tap lands on the answer.
    page.evaluate("document.querySelector('[aria-label=\"Forget Garlic\"]').click()")
    page.mouse.click(place["x"] + 20, place["y"] + 20)
    answer(page, "Cancel")
    assert client.classes() == ["Garlic", "Cucumber"]
    press(page, "Forget Garlic")
    answer(page, "Forget")
    says(page, "Undo brings it back.")
    client.teach(png_files(4), "Fig")
    expect(page.locator("#outcome")).to_be_hidden()


def test_a_dropped_folder_gives_its_photos_and_a_reload_keeps_them(context, client, tmp_path):
    (folder := tmp_path / "figs" / "more").mkdir(parents=True)
    for number, data in enumerate(png_files(4, 4)):
        ([folder, folder.parent][number % 2] / f"{number}.png").write_bytes(data)
    (folder / ".DS_Store").write_bytes(b"x")
    page = opened(context, client, "known")
    session = context.new_cdp_session(page)
    data = {"items": [], "files": [str(folder.parent)], "dragOperationsMask": 1}
    with slow_storage(page):
        for kind in ("dragEnter", "dragOver", "drop"):
            session.send("Input.dispatchDragEvent", {"type": kind, "x": 99, "y": 99, "data": data})
        page.get_by_label("What is it called?").fill("Fig")
        expect(page.locator("#photos li")).to_have_count(4)
        assert asks_before_leaving(page)
    # Playwright's wait_for_function polls through eval, which the page's security policy forbids.
    until(lambda: not asks_before_leaving(page))
    page.reload()
    press(page, "Teach 4 photos")
    says(page, "Learned “Fig”, which is new, from 4 photos.")


def test_photos_outlive_their_files_and_their_tab_and_a_double_tap_teaches(
    context, client, tmp_path
):
    for number, data in enumerate(png_files(4, 3)):
        (tmp_path / f"{number}.png").write_bytes(data)
    first = opened(context, client, "teach")
    with first.expect_file_chooser() as chooser:
        press(first, "Choose photos")
    chooser.value.set_files(files := list(tmp_path.glob("*.png")))
    expect(first.locator("#photos li")).to_have_count(3)
    for file in files:
        file.unlink()
    until(lambda: not asks_before_leaving(first))
    beside = opened(context, client, "teach")
    beside.wait_for_timeout(1000)
    expect(beside.locator("#photos li")).to_have_count(0)
    first.close()
    page = opened(context, client, "teach")
    says(page, "from a page that was closed")
    page.get_by_label("What is it called?").fill("cucumber")
    says(page, "“Cucumber” is known", "#standing")
    page.get_by_role("button", name="Teach 3 photos").dblclick(delay=100)
    says(page, "Learned more of “Cucumber” from 3 photos.")


def test_a_wrong_correction_is_taken_back_by_the_next(context, client):
    page = opened(context, client, "recognise")
    choose(page, png_files(1, 1, seed=1), "Choose photo")
    press(page, "Teach it as Cucumber")
    says(page, "Learned more of “Cucumber”")
    press(page, "Teach it as Garlic")
    answer(page, "Teach")
    says(page, "Learned more of “Garlic”")
    assert photos_of(client) == {"Garlic": 13, "Cucumber": 12}


def test_an_answer_follows_the_model_and_a_lookalike_is_a_warning(context, client):
    page = opened(context, client, "recognise")
    choose(page, png_files(4, 1, seed=1), "Choose photo")
    expect(page.locator("#answer")).to_be_visible()
    client.teach(png_files(4, 12), "Fig")
    expect(page.locator("#top button").first).to_contain_text("Fig")
    page.locator("[data-show=teach]").click()
    choose(page, png_files(4, 12, seed=2))
    teach(page, "Plum", 12)
    says(page, "looks much like “Fig”", "#warning")
    expect(page.locator("#message")).not_to_contain_text("Fig")
    press(page, "Known")
    expect(page.locator("#classes .warning:visible")).to_have_count(2)


def test_a_held_button_and_a_dragged_region(context, client, gate, path):
    page = opened(context, client, "teach")
    press(page, "Use camera")
    press(page, "Take photo")
    expect(page.locator("#photos li")).to_have_count(1)
    press(page, "Remove all")
    answer(page, "Remove")
    (video := page.locator("#teach video")).scroll_into_view_if_needed()
    box = video.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 1)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] + 9, box["y"] + box["height"] / 2)
    page.mouse.up()
    page.locator("#snap").hover()
    page.mouse.down()
    expect(page.locator("#photos li").nth(3)).to_be_attached()
    page.mouse.up()
    page.wait_for_timeout(700)
    teach(page, "Dial", count := page.locator("#photos li").count())
    says(page, "photos of “Dial”", "#activity")
    sent = list(path.parent.glob(".*.uploads/*/[0-9]*"))
    assert len(sent) == count
    assert np.array(Image.open(io.BytesIO(sent[0].read_bytes())).size) == pytest.approx(
        [640, 360], abs=8
    )
    gate.set()
    says(page, "Learned “Dial”")

    press(page, "Recognise")
    page.route("**/predict*", lambda route: route.abort(), times=1)
    press(page, "Use camera")
    with page.expect_response("**/predict*") as live:
        [found] = live.value.json()["predictions"]
    assert found["label"] == "Dial"
    assert found["attention"]["box"] == pytest.approx([0.5, 0, 1, 0.5], abs=0.02)
    with page.expect_request(re.compile(r"predict\?attention=true&top=3$")):
        press(page, "Whole picture")
    press(page, "Teach it as Garlic")
    says(page, "Learned more of “Garlic”")
    assert Learner.load(path).info().region is None


def test_eighty_classes_with_a_keyboard_and_large_text(context, backbone, path):
    Learner(backbone).learn(*tinted(range(80), 1), save_to=path)
    with serving(path, backbone) as client:
        page = opened(context, client, "known")
        page.evaluate("document.documentElement.style.fontSize = '200%'")
        page.get_by_label("Search").focus()
        for key in ("Tab", "End", "ArrowUp"):
            page.keyboard.press(key)
        last = page.get_by_role("button", name="Rename 78")
        expect(last).to_be_focused()
        place = last.bounding_box()["y"]
        client.post("/forget", json={"classes": ["3"]})
        expect(page.locator("#count")).to_have_text("(79)")
        expect(last).to_be_focused()
        assert last.bounding_box()["y"] == pytest.approx(place, abs=2)
        for key in ("Tab", "Enter"):
            page.keyboard.press(key)
        answer(page, "Forget")
        expect(page.get_by_role("button", name="Rename 79")).to_be_focused()
        page.get_by_label("Search").fill("7")
        expect(page.locator("#classes li")).to_have_count(16)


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
    expect(page.locator("#photos li")).to_have_count(4)
    until(lambda: not asks_before_leaving(page))
    page.reload()
    teach(page, "Fig", 4)
    says(page, "Learned “Fig”, which is new, from 3 photos.")
    says(page, "Could not read a.png.")


def test_it_does_without_what_came_after_safari_15_4(context, client, gate):
    context.add_init_script("""
      delete AbortSignal.timeout;
      delete AbortSignal.any;
      delete HTMLElement.prototype.inert;
      delete Promise.withResolvers;
      for (const name of ["toSorted", "toReversed", "findLast"]) delete Array.prototype[name];
    """)
    page = opened(context, client, "teach")
    choose(page, png_files(4, 3))
    teach(page, "Fig", 3)
    expect(page.locator("#gathered")).to_have_css("pointer-events", "none")
    gate.set()
    says(page, "Learned “Fig”")
    press(page, "Known (3)")
    press(page, "Rename Fig")
    reply(page, "Date", "Rename")
    says(page, "It is now “Date”.")


def test_a_device_that_never_answers_is_given_up_on(context, client):
    page = context.new_page()
    page.clock.install()
    page.route("**/health", lambda route: None)
    with page.expect_request("**/health"):
        page.goto(str(client.base_url))
    page.clock.fast_forward(11_000)
    says(page, "does not answer", "#connection")
    page.unroute_all()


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
            says(page, told, "#connection")
            page.get_by_label("Access token").fill(typed)
            press(page, "Unlock")
        expect(page.locator("#teach")).to_be_visible()
        page.evaluate("localStorage.clear(); sessionStorage.clear()")
        page.goto(f"{client.base_url}/index.html#token={token}\N{ZERO WIDTH SPACE}")
        expect(page.locator("#teach")).to_be_visible()
        assert token not in page.url
