"""Known and History, also with two pages at once and a device that does not answer."""

import platform
import threading

import pytest
from helpers.page import (
    HOSTILE,
    answer,
    choose,
    go,
    only_chromium,
    opened,
    photos_of,
    press,
    reply,
    says,
    teach,
)
from helpers.pictures import tinted
from helpers.serving import png_files, serving
from playwright.sync_api import expect

from everlearn import Learner
from everlearn.core.draft import Draft


def test_an_undo_takes_back_only_what_its_question_named(context, client):
    client.post("/rename", json={"old": "Garlic", "new": "Lemon"})
    page = opened(context, client, "known")
    press(page, "Undo renaming Garlic to Lemon")
    client.teach(png_files(4) + png_files(2, 2, seed=1), ["Fig"] * 3 + ["Cucumber"] * 2)
    expect(page.locator("#classes > li")).to_have_count(3)
    answer(page, "Undo")
    says(page, "changed meanwhile")
    assert photos_of(client) == {"Lemon": 12, "Cucumber": 14, "Fig": 3}
    press(page, "Undo teaching")
    says(page, "2 of the 14 photos of “Cucumber”, “Fig” with its 3 photos", "dialog[open]")
    answer(page, "Undo")
    says(page, "Took back")
    assert photos_of(client) == {"Lemon": 12, "Cucumber": 12}


def test_undoing_anothers_task_says_whose_it_is_tells_them_and_can_be_mended(context, client):
    theirs = opened(context, client, "history")
    theirs.get_by_label("Your name").fill("Mia")
    go(theirs, "teach")
    choose(theirs, png_files(4))
    teach(theirs, "mango", 3)
    says(theirs, "Learned “mango”")
    mine = opened(context, client, "known")
    press(mine, "Undo teaching “mango”")
    says(mine, "This is not yours: Mia did it today", "dialog[open]")
    answer(mine, "Undo")
    says(mine, "Took back teaching “mango”")
    says(theirs, "Somebody else has taken back what you taught of “mango”")
    expect(theirs.locator("#outcomes")).not_to_contain_text("Learned")
    press(theirs, "Bring it back")
    says(theirs, "Brought back “mango”")
    assert photos_of(client)["mango"] == 3


def test_a_forgotten_class_comes_back_after_anothers_change(context, client):
    mine, theirs = opened(context, client, "known"), opened(context, client, "known")
    press(mine, "Forget Garlic")
    answer(mine, "Forget")
    says(mine, "Forgot “Garlic”")
    expect(theirs.locator("#classes > li")).to_have_count(1)
    press(theirs, "Rename Cucumber")
    reply(theirs, "Gherkin", "Rename")
    says(theirs, "It is now “Gherkin”")
    press(mine, "Bring it back")
    says(mine, "Brought back “Garlic”")
    assert photos_of(client) == {"Garlic": 12, "Gherkin": 12}


def test_history_mends_any_task(context, client):
    client.teach(png_files(4), HOSTILE)
    client.teach(png_files(5, 2), "Leek")
    page = opened(context, client, "history")
    says(page, f"on {platform.node()}", "#entries")
    press(page, f"Wrong name: {HOSTILE}")
    reply(page, "Lek", "Move them")
    answer(page, "It is “Leek”")
    says(page, "now count as “Leek”")
    page.get_by_label("Find a thing").fill("garl")
    expect(page.locator("#entries > li")).to_have_count(1)
    press(page, "Take back Garlic")
    answer(page, "Take back")
    says(page, "Took back those photos")
    assert photos_of(client) == {"Cucumber": 12, "Leek": 5}
    press(page.locator("#entries"), "Bring back “Garlic”")
    says(page, "Brought back “Garlic”")
    assert photos_of(client) == {"Garlic": 12, "Cucumber": 12, "Leek": 5}


@pytest.mark.parametrize("was_made", [True, False])
def test_a_change_that_gets_no_answer_is_pending_and_then_true(context, client, was_made):
    page = opened(context, client, "known")
    page.route("**/rename", lambda route: route.abort())
    page.get_by_label("Search").fill("garl")
    press(page, "Rename Garlic")
    seen = client.get("/health").json()["version"]
    reply(page, "Onion", "Rename")
    says(page, "has not said yet whether that is done")
    new = "Onion" if was_made else "Leek"
    client.post("/rename", json={"old": "Garlic", "new": new, "version": seen})
    page.unroute("**/rename")
    says(page, "It is now “Onion”" if was_made else "changed meanwhile")
    expect(page.locator("#outcomes > li")).to_have_count(1)
    if was_made:
        expect(page.locator("#classes bdi")).to_have_text(["Onion"])


@only_chromium
def test_a_device_that_hangs_during_a_change_is_waited_for(context, client, monkeypatch):
    awake, forget = threading.Event(), Draft.forget
    monkeypatch.setattr(Draft, "forget", lambda *at, **more: awake.wait(60) and forget(*at, **more))
    page = context.new_page()
    page.clock.install()
    page.goto(f"{client.base_url}/#known")
    press(page, "Forget Garlic")
    answer(page, "Forget")
    says(page, "Forgetting “Garlic”…")
    page.clock.fast_forward(11_000)
    says(page, "has not said yet")
    awake.set()
    says(page, "Forgot “Garlic”")
    assert client.classes() == ["Cucumber"]


def test_a_slip_in_a_name_makes_no_twin_and_two_classes_can_be_joined(context, client):
    page = opened(context, client, "recognise")
    choose(page, png_files(2, 1, seed=1), "Choose photo")
    press(page, "Something else")
    reply(page, "Cucmuber", "Teach")
    answer(page, "It is “Cucumber”")
    says(page, "Learned more of “Cucumber”")

    client.teach(png_files(4), "Screw 1-12")
    go(page, "teach")
    choose(page, png_files(5))
    page.get_by_label("What is it called?").fill("gar")
    says(page, "“gar” is a new name.", ".standing")
    press(page, "Garlic")
    says(page, "is known, from 12 photos", ".standing")
    teach(page, "Screw 11-2", 3)
    answer(page, "Add “Screw 11-2” as new")
    says(page, "Learned “Screw 11-2”, which is new")

    go(page, "known")
    press(page, "Rename Screw 1-12")
    reply(page, "\u200b", "Rename")
    says(page, "nothing that can be seen", "dialog .failure")
    expect(page.locator("dialog[open] input")).to_have_value("\u200b")
    reply(page, "garlic", "Rename")
    answer(page, "Join it to “Garlic”")
    says(page, "is now part of “Garlic”")
    assert photos_of(client) == {"Garlic": 15, "Cucumber": 13, "Screw 11-2": 3}


def test_a_double_tap_forgets_nothing(context, client):
    page = opened(context, client, "known")
    press(page, "Forget Garlic")
    place = page.locator("dialog[open] .main").bounding_box()
    answer(page, "Cancel")
    # The worst case: the second tap lands on the answer.
    page.evaluate("document.querySelector('[aria-label=\"Forget Garlic\"]').click()")
    page.mouse.click(place["x"] + 20, place["y"] + 20)
    answer(page, "Cancel")
    assert client.classes() == ["Garlic", "Cucumber"]


def test_eighty_classes_with_a_keyboard_and_large_text(context, backbone, path):
    Learner(backbone).learn(*tinted(range(80), 1), save_to=path)
    with serving(path, backbone) as client:
        page = opened(context, client, "known")
        page.evaluate("document.documentElement.style.fontSize = '200%'")
        page.get_by_label("Search").focus()
        for key in ("Tab", "Tab", "End", "ArrowUp"):
            page.keyboard.press(key)
        last = page.get_by_role("button", name="Rename 78")
        expect(last).to_be_focused()
        place = last.bounding_box()["y"]
        client.post("/forget", json={"classes": ["3"]})
        expect(page.locator("#classes > li")).to_have_count(79)
        expect(last).to_be_focused()
        assert last.bounding_box()["y"] == pytest.approx(place, abs=2)
        for key in ("Tab", "Enter"):
            page.keyboard.press(key)
        answer(page, "Forget")
        expect(page.get_by_role("button", name="Add photos of 79")).to_be_focused()
        page.get_by_label("Search").fill("7")
        expect(page.locator("#classes > li")).to_have_count(16)
