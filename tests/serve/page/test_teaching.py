"""Teaching from photos and from the browser's camera, and correcting an answer."""

import io
import re
from contextlib import contextmanager

import numpy as np
import pytest
from helpers.loopback import until
from helpers.page import (
    HOSTILE,
    answer,
    asks_before_leaving,
    choose,
    drag,
    go,
    hold,
    only_chromium,
    opened,
    photos_of,
    press,
    reply,
    says,
    teach,
)
from helpers.serving import png_files, serving
from PIL import Image
from playwright.sync_api import expect

from everlearn import Learner
from everlearn.stats.head import StatisticsHead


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


def drop(page, folder):
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(folder)], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 99, "y": 99, "data": data})


def test_from_nothing_to_teaching_recognising_correcting_and_tidying(
    context, backbone, path, monkeypatch
):
    with serving(path, backbone) as client:
        page = opened(context, client)
        label = page.locator("#answer .label")
        choose(page, [*png_files(1, 12), ("clip.mp4", "video/mp4", b"x"), b"broken", b"removed"])
        says(page, "clip.mp4")
        page.get_by_title("Remove", exact=True).last.click()
        teach(page, "plum", 13)
        says(page, "Learned “plum”, which is new, from 12 photos.")
        says(page, "a.png: not an image in a known format")
        choose(page, png_files(2, 12))
        teach(page, HOSTILE, 12)
        says(page, f"Learned “{HOSTILE}”")
        says(page, re.compile(r"It gets about \d+% of photos like these right"))

        go(page, "recognise")
        choose(page, png_files(1, 1), "Choose photo")
        expect(label).to_have_text("plum")
        says(page, "sure, if it is one of the 2 things taught", "#answer .detail")
        expect(page.locator("#patches")).to_be_visible()
        # So that the next picture is unknown, whatever this miniature backbone makes of it.
        monkeypatch.setattr(StatisticsHead, "threshold", 2)
        choose(page, png_files(4, 1), "Choose photo")
        expect(label).to_have_text("Unknown")
        expect(page.locator("#answer")).not_to_contain_text("%")
        monkeypatch.undo()
        press(page, "Something else")
        reply(page, "constructor", "Teach")
        expect(label).to_have_text("constructor")
        says(page, "Too few photos to rely on: add 9 more.")
        expect(page.locator("#answer .top button")).to_have_count(3)
        shares = page.locator("#answer .top small").all_inner_texts()
        assert shares == sorted(shares, key=lambda share: -int(share[:-1]))
        choose(page, png_files(4, 1), "Choose photo")
        press(page, "Teach it as constructor")
        says(page, "taught these photos before")
        choose(page, png_files(4, 1), "Choose photo")
        expect(page.locator("#answer")).to_be_visible()
        press(page, "Teach it as plum")
        says(page, "1 photo had been taught as “constructor”")
        says(page, "Learned more of “plum” from 1 photo.")

        go(page, "known")
        press(page, f"Rename {HOSTILE}")
        reply(page, "pear", "Rename")
        says(page, "It is now “pear”.")
        press(page, "Forget constructor")
        answer(page, "Forget")
        expect(page.locator("#classes > li")).to_have_count(2)
        press(page, "Undo forgetting “constructor”")
        answer(page, "Undo")
        expect(page.locator("#classes > li")).to_have_count(3)
    assert Learner.load(path).info().images == {"plum": 13, "pear": 12, "constructor": 1}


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
    expect(theirs.locator("#lessons .pictures li")).to_have_count(0)
    expect(mine.locator("#lessons .pictures li")).to_have_count(3)
    assert client.classes() == ["Garlic", "Cucumber", "Fig"]


@only_chromium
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
    own = page.evaluate("Object.keys(localStorage).find((key) => key.startsWith('task:')).slice(5)")
    client.ended(client.start(png_files(4), "Fig", id=own))
    press(page, "Cancel")
    says(page, "It was too late to cancel.")


def test_photos_chosen_during_a_task_stay_apart_from_its_own(context, client, gate):
    page = opened(context, client, "teach")
    choose(page, png_files(4, 5))
    teach(page, "Fig", 5)
    says(page, "photos of “Fig”", "#activity")
    choose(page, png_files(5, 2))
    press(page, "Cancel")
    says(page, "Cancelled")
    expect(page.locator("#lessons .main")).to_have_text(["Teach 5 photos", "Teach 2 photos"])
    gate.set()
    teach(page, "Leek", 2)
    says(page, "Learned “Leek”, which is new, from 2 photos.")
    expect(page.get_by_label("What is it called?")).to_have_value("Fig")


def test_a_task_whose_tab_was_closed_ends_in_the_next(context, client, gate):
    first = opened(context, client, "teach")
    choose(first, png_files(4))
    teach(first, "Fig", 3)
    says(first, "photos of “Fig”", "#activity")
    first.close()
    gate.set()
    until(lambda: "Fig" in client.classes())
    page = opened(context, client, "teach")
    says(page, "Learned “Fig”, which is new, from 3 photos.")
    expect(page.locator("#lessons > li")).to_have_count(0)


def test_every_file_that_cannot_be_read_is_named(context, client):
    page = opened(context, client, "teach")
    broken = [(f"{number}.png", "image/png", png_files(4, 1)[0][:99]) for number in range(9)]
    choose(page, broken)
    teach(page, "Fig", 9)
    says(page, "“Fig” was not learned")
    named = [f"{number}.png: the file is cut short" for number in range(9)]
    expect(page.locator("#outcomes li li")).to_have_text(named)
    choose(page, png_files(4), "Add more")
    press(page, "Teach 12 photos")
    says(page, "Learned “Fig”")
    expect(page.locator("#outcomes li li")).to_have_text(named)
    expect(page.locator("#outcomes .failure")).to_have_count(0)


@only_chromium
def test_a_dropped_folder_gives_its_photos_and_a_reload_keeps_them(context, client, tmp_path):
    (folder := tmp_path / "figs" / "more").mkdir(parents=True)
    for number, data in enumerate(png_files(4, 4)):
        ([folder, folder.parent][number % 2] / f"{number}.png").write_bytes(data)
    (folder / ".DS_Store").write_bytes(b"x")
    page = opened(context, client, "known")
    with slow_storage(page):
        drop(page, folder.parent)
        page.get_by_label("What is it called?").fill("Fig")
        expect(page.locator("#lessons .pictures li")).to_have_count(4)
        assert asks_before_leaving(page)
    # Playwright's wait_for_function polls through eval, which the page's security policy forbids.
    until(lambda: not asks_before_leaving(page))
    page.reload()
    press(page, "Teach 4 photos")
    says(page, "Learned “Fig”, which is new, from 4 photos.")


@only_chromium
def test_a_folder_of_folders_gives_a_class_for_each(context, client, tmp_path):
    for number, name in enumerate(["Fig", "garlic", "Kiwi"], 4):
        (folder := tmp_path / "shop" / "week 1" / name).mkdir(parents=True)
        for place, data in enumerate(png_files(number, number)):
            (folder / f"{place}.png").write_bytes(data)
    page = opened(context, client, "known")
    drop(page, tmp_path / "shop")
    press(page, "Teach all 3 things")
    expect(page.locator("#outcomes > .good")).to_have_count(3)
    assert photos_of(client) == {"Garlic": 17, "Cucumber": 12, "Fig": 4, "Kiwi": 6}


def test_photos_outlive_their_files_and_their_tab_and_a_double_tap_teaches(
    context, client, tmp_path
):
    for number, data in enumerate(png_files(4, 3)):
        (tmp_path / f"{number}.png").write_bytes(data)
    first = opened(context, client, "teach")
    with first.expect_file_chooser() as chooser:
        press(first, "Choose photos")
    chooser.value.set_files(files := list(tmp_path.glob("*.png")))
    expect(first.locator("#lessons .pictures li")).to_have_count(3)
    for file in files:
        file.unlink()
    until(lambda: not asks_before_leaving(first))
    beside = opened(context, client, "teach")
    beside.wait_for_timeout(1000)
    expect(beside.locator("#lessons .pictures li")).to_have_count(0)
    first.close()
    page = opened(context, client, "teach")
    says(page, "from a page that was closed")
    page.get_by_label("What is it called?").fill("cucumber")
    says(page, "“Cucumber” is known", ".standing")
    page.get_by_role("button", name="Teach 3 photos").dblclick(delay=100)
    says(page, "Learned more of “Cucumber” from 3 photos.")


@pytest.mark.parametrize("is_live", [False, True])
def test_a_wrong_correction_is_taken_back_by_the_next(context, client, gate, is_live):
    page = opened(context, client, "recognise")
    if is_live:
        press(page, "Use camera")
    else:
        choose(page, png_files(1, 1, seed=1), "Choose photo")
    press(page, "Teach it as Cucumber")
    says(page, "photos of “Cucumber”", "#activity")
    press(page, "Teach it as Garlic")
    gate.set()
    says(page, "now count as “Garlic”")
    assert photos_of(client) == {"Garlic": 13, "Cucumber": 12}
    expect(page.get_by_role("button", name="Teach it as Garlic")).to_be_focused()


def test_an_answer_follows_the_model_and_a_lookalike_is_a_warning(context, client):
    page = opened(context, client, "recognise")
    choose(page, png_files(4, 1, seed=1), "Choose photo")
    expect(page.locator("#answer")).to_be_visible()
    client.teach(png_files(4, 12), "Fig")
    expect(page.locator("#answer .top button").first).to_contain_text("Fig")
    go(page, "teach")
    choose(page, png_files(4, 12, seed=2))
    teach(page, "Plum", 12)
    says(page, "looks much like “Fig”")
    go(page, "known")
    worst = page.locator("#classes > li").filter(has_text="It looks much like")
    expect(worst).to_have_count(2)
    assert set(page.locator("#classes bdi").all_inner_texts()[:2]) == {"Fig", "Plum"}
    press(page, "Add photos of Fig")
    choose(page, png_files(4, 2, seed=3))
    press(page, "Teach 2 photos")
    says(page, "Learned more of “Fig”")


def test_a_held_button_and_a_dragged_region(context, client, gate, path):
    page = opened(context, client, "teach")
    press(page, "Use camera")
    press(page, "Take photo")
    expect(page.locator("#lessons .pictures li")).to_have_count(1)
    press(page, "Remove all")
    answer(page, "Remove")
    drag(page, video := page.locator("#teach video"), (0.5, 0.005), (1.02, 0.5))
    size = np.array(video.evaluate("(video) => [video.videoWidth, video.videoHeight]"))
    fourth = page.locator("#lessons .pictures li").nth(3)
    hold(page, page.locator("#snap"), expect(fourth).to_be_attached)
    page.wait_for_timeout(700)
    teach(page, "Dial", count := page.locator("#lessons .pictures li").count())
    says(page, "photos of “Dial”", "#activity")
    sent = list(path.parent.glob(".*.uploads/*/[0-9]*"))
    assert len(sent) == count
    assert np.array(Image.open(io.BytesIO(sent[0].read_bytes())).size) == pytest.approx(
        size / 2, abs=8
    )
    gate.set()
    says(page, "Learned “Dial”")

    go(page, "recognise")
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
