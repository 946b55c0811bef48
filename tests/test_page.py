"""The page in headless Chromium, at a phone's size and with its made-up camera."""

import os
import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright
from serving import pictures, serving

from everlearn import Learner
from everlearn.serve import jobs
from everlearn.stats.head import StatisticsHead

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
CAMERA = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
DROP = """files => {
  const dataTransfer = new DataTransfer();
  for (const bytes of files) dataTransfer.items.add(new File([new Uint8Array(bytes)], "a.png"));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""
HOSTILE = "<img src=x onerror=alert(1)>"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH or in $CHROMIUM")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=CAMERA)


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 360, "height": 740}) as context:
        page, errors, places = context.new_page(), [], set()
        page.on("pageerror", errors.append)
        page.on("request", lambda request: places.add(request.url.split("/")[2].split(":")[0]))
        yield page
        assert (errors, places) == ([], {"127.0.0.1"})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def press(page, name):
    page.get_by_role("button", name=name).last.click()


def choose(page, button, files):
    with page.expect_file_chooser() as chooser:
        press(page, button)
    chooser.value.set_files(
        [{"name": "a.png", "mimeType": "image/png", "buffer": b} for b in files]
    )


def teach(page, name, count):
    page.get_by_label("What is it called?").fill(name)
    press(page, f"Teach {count} photo")


def reply(page, text, button):
    page.locator("#reply").fill(text)
    page.get_by_role("dialog").get_by_role("button", name=button).click()


def test_from_nothing_to_teaching_recognising_correcting_and_tidying(
    page, backbone, tmp_path, monkeypatch
):
    said, label = page.get_by_role("status"), page.locator("#label")
    with serving(tmp_path / "model", backbone) as client:
        page.goto(str(client.base_url))
        choose(page, "Choose photos", [*pictures(1, 12), b"broken", b"removed"])
        page.get_by_title("Remove").last.click()
        teach(page, "plum", 13)
        expect(said).to_have_text("Learned “plum” from 12 photos. Could not read a.png.")
        page.evaluate(DROP, list(map(list, pictures(2, 12))))
        teach(page, HOSTILE, 12)
        expect(said).to_contain_text(f"Learned “{HOSTILE}”")

        press(page, "Recognise")
        choose(page, "Choose photo", pictures(1, 1))
        expect(label).to_have_text("plum")
        expect(page.locator("#patches")).to_be_visible()
        # So that the next picture is unknown, whatever this miniature backbone makes of it.
        monkeypatch.setattr(StatisticsHead, "threshold", 2)
        choose(page, "Choose photo", pictures(4, 1))
        expect(label).to_have_text("Unknown")
        monkeypatch.undo()
        press(page, "Teach this picture")
        reply(page, "fig", "Teach")
        expect(label).to_have_text("fig")
        press(page, "Wrong?")
        reply(page, " PLUM ", "Teach")
        expect(page.locator("#classes")).to_contain_text("plum13 photos")

        press(page, "Known (3)")
        press(page, f"Rename {HOSTILE}")
        reply(page, "pear", "Rename")
        expect(said).to_have_text("It is now “pear”.")
        press(page, "Forget fig")
        page.get_by_role("dialog").get_by_role("button", name="Forget").click()
        expect(page.locator("#classes li")).to_have_count(2)
        press(page, "Recognise")
        expect(label).not_to_have_text("fig")
        press(page, "Known")
        press(page, "Undo forgetting fig")
        page.get_by_role("dialog").get_by_role("button", name="Undo").click()
        expect(page.locator("#classes li")).to_have_count(3)
    assert Learner.load(tmp_path / "model").classes == ["plum", "pear", "fig"]
    press(page, "Recognise")
    choose(page, "Choose photo", pictures(1, 1))
    expect(said).to_contain_text("does not answer")


def test_the_camera_a_cancelled_task_and_a_token(page, backbone, tmp_path, monkeypatch):
    gate, learn, token = threading.Event(), jobs.learn_task, "0123456789abcdef"

    def held(*given, progress, **options):
        def step(activity, done, total):
            progress(activity, done, total)
            gate.wait(0 if activity == "checking images" else 30)

        return learn(*given, progress=step, **options)

    monkeypatch.setattr(jobs, "learn_task", held)
    with serving(tmp_path / "model", backbone, token) as client:
        page.goto(str(client.base_url))
        reply(page, token, "Unlock")
        press(page, "Use camera")
        for _ in range(2):
            press(page, "Take photo")
        teach(page, "dial", 2)
        expect(page.get_by_role("progressbar")).to_have_attribute("value", "0.5")
        with page.expect_response(lambda response: response.request.method == "DELETE"):
            press(page, "Cancel")
        gate.set()
        expect(page.get_by_role("status")).to_contain_text("Cancelled")
        press(page, "Teach 2 photos")
        expect(page.get_by_role("status")).to_contain_text("Learned “dial”")

        page.evaluate("localStorage.clear()")
        page.goto(f"{client.base_url}/index.html#token={token}\N{ZERO WIDTH SPACE}")
        expect(page.locator("#recognise")).to_be_visible()
        page.route("**/predict*", lambda route: route.abort(), times=1)
        press(page, "Use camera")
        for _ in range(3):
            with page.expect_response("**/predict*") as live:
                assert live.value.json()["predictions"][0]["label"] == "dial"
        expect(page.locator("#answer")).to_be_visible()
        press(page, "Stop camera")
        assert token not in page.url
