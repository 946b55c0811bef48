"""Live and Review, with a box's own camera."""

import re
from contextlib import closing

import pytest
from helpers.cameras import PASSWORD, Camera
from helpers.loopback import until
from helpers.page import HOSTILE, answer, drag, hold, opened, photos_of, press, reply, says
from helpers.serving import serving_box, write_config
from playwright.sync_api import expect

from everlearn import Learner
from everlearn.box.config import ConfigFile
from everlearn.serve import inbox


@pytest.fixture
def camera(quick, monkeypatch):
    monkeypatch.setattr(inbox, "MOST_CANDIDATES", 1)
    with closing(Camera()) as camera:
        yield camera


def test_from_no_model_to_a_working_sensor(context, camera, backbone, tmp_path):
    token = "0123456789abcdef"
    sensors = {"other": {"source": camera.url}, HOSTILE: {"source": camera.url, "model": "door"}}
    config = write_config(tmp_path / "box.toml", **sensors)
    with serving_box(config, backbone, token) as client:
        page = context.new_page()
        page.goto(f"{client.base_url}/#token={token}")
        card = page.locator(".sensor").last
        label, button = card.locator(".label"), card.locator(".hold")
        expect(card.locator("h2")).to_have_text(HOSTILE)
        expect(label).to_have_text("Nothing taught yet")
        expect(card.locator("img")).to_be_visible()
        drag(page, card.locator("img"), (0.25, 0.1), (0.75, 0.9))
        says(page, "The area is saved")
        region = ConfigFile(config).settings().sensors[1].region
        assert region == pytest.approx((0.25, 0.1, 0.75, 0.9), abs=0.01)

        for camera.colour in ("red", "green"):
            page.wait_for_timeout(1000)
            hold(
                page, button, lambda: expect(button).to_contain_text(re.compile(r"[6-9] pictures"))
            )
            expect(page.locator("dialog img").first).to_have_js_property("naturalWidth", 24)
            reply(page, camera.colour, "Teach")
            says(page, f"Learned “{camera.colour}”, which is new")
        expect(label).to_have_text("green")
        camera.colour = "red"
        expect(card.locator(".top bdi")).to_have_text(["red", "green"])
        expect(page.locator(".sensor .label").first).to_have_text("Nothing taught yet")

        press(card, "Whole picture")
        says(page, "teach them again", "dialog[open]")
        answer(page, "Change the area")
        expect(card.locator(".region")).to_be_hidden()
        press(card, "Previous area")
        answer(page, "Change the area")
        expect(card.locator(".region")).to_be_visible()
        assert Learner.load(tmp_path / "door").info().region == region
        assert ConfigFile(config).settings().sensors[1].region == region

        camera.state = "down"
        expect(label).to_have_text("No picture")
        expect(card.locator("img")).to_be_hidden()
        assert PASSWORD not in page.content()
        camera.state = "running"
        expect(card.locator("img")).to_be_visible()


def test_a_thing_that_keeps_coming_is_named_without_its_strays(context, camera, backbone, model):
    door = {"source": camera.url, "model": model.name}
    with serving_box(write_config(model.with_name("box.toml"), door=door), backbone) as client:
        page, other = opened(context, client, "live"), opened(context, client, "review")
        for count, colour in enumerate(["blue", "green", "blue", "red", "blue"], 1):
            until(lambda count=count: client.sensor()["to_review"] == count)
            camera.colour = colour
        says(page, "The same unknown thing has come 3 times", ".sensor")
        expect(page.locator(".sensor")).not_to_contain_text("%")
        page.get_by_role("link", name="Name it in Review").click()
        group = page.locator("#groups > li").first
        expect(group).to_contain_text("This keeps coming")
        expect(group).not_to_contain_text("%")
        group.locator(".pictures button").first.click()
        press(group, "Name it")
        reply(page, "blue", "Teach 2 pictures")
        says(page, "Learned “blue”, which is new, from 2 photos.")
        expect(group.locator(".pictures button")).to_have_count(1)
        expect(other.locator("#groups")).not_to_contain_text("This keeps coming")

        page.locator("#groups").hover()  # so the groups hold still, with a name that is then old
        client.post("/rename", json={"old": "green", "new": "lime"})
        expect(other.locator("#groups")).to_contain_text("lime")
        press(page, "Yes, “green”")
        says(page, "Learned more of “lime” from 1 photo.")
        press(page, "Wrong name")
        answer(page, "red")
        says(page, "now count as “red”")
        assert photos_of(client) == {"lime": 8, "red": 9, "blue": 2}
        count = client.sensor()["to_review"]
        press(group, "Dismiss")
        expect(page.locator("#waiting")).to_have_text(str(count - 1))
