"""Who may call the service, and how much they may send."""

import io
import socket
from contextlib import ExitStack

from helpers.loopback import until
from helpers.serving import ONE, Client, form, serving
from PIL import Image

from everlearn.serve import connections, guard

TOKEN = "0123456789abcdef"


def test_other_sites_cannot_drive_it(client):
    port = client.base_url.port
    for header, value, status in [
        ("Host", f"localhost:{port}", 200),
        ("Host", f"[::1]:{port}", 200),
        ("Origin", f"http://127.0.0.1:{port}", 200),
        ("Host", f"shop.example:{port}", 403),
        ("Host", "127.0.0.1.shop.example", 403),
        ("Host", "shop.example@127.0.0.1", 403),
        ("Origin", "http://shop.example", 403),
        ("Origin", f"http://127.0.0.1:{port + 1}", 403),
        ("Origin", "null", 403),
    ]:
        answer = client.post("/predict", files=form(ONE[:1]), headers={header: value})
        assert (value, answer.status_code) == (value, status)
    assert "frame-ancestors 'none'" in client.get("/").headers["content-security-policy"]


def test_with_a_token_only_the_page_itself_is_open(path, backbone):
    with serving(path, backbone, TOKEN) as client:
        right = {"Authorization": f"Bearer {TOKEN}", "Host": "camera.example"}
        described = client.get("/openapi.json", headers=right).json()["paths"]
        assert len(described) == 25
        for route, methods in described.items():
            for method in methods:
                for wrong in (b"", b"Bearer", b"Bearer \xe9", f"Basic {TOKEN}".encode()):
                    headers = {"Authorization": wrong}
                    assert client.request(method, route, headers=headers).status_code == 401
        assert client.get("/").status_code == client.get("/main.js").status_code == 200


def test_wrong_and_oversized_requests_get_a_reason(client, monkeypatch):
    Image.new("1", (15000, 15000)).save(vast := io.BytesIO(), "PNG")
    monkeypatch.setitem(guard.LIMITS, "/learn", guard.Limit(10**6, 2))
    multipart = {"Content-Type": "multipart/form-data; boundary=b"}
    start = b'--b\r\nContent-Disposition: form-data; name="images"; filename="a"\r\n\r\n'
    for status, answer in [
        (422, client.predict([b"broken"])),
        (422, client.post("/predict", data={"images": "/etc/hostname"})),
        (422, client.start(ONE, ["a", "b"])),
        (422, client.start(ONE, " ")),
        (422, client.post("/rename", content=b"{")),
        (422, client.post("/forget", json={"classes": []})),
        (400, client.post("/predict", content=b"nonsense", headers=multipart)),
        (404, client.get("/jobs/none")),
        (404, client.get("/%2e%2e/routes.py")),
        (413, client.predict(ONE * 6)),
        (413, client.predict([vast.getvalue()])),
        (413, client.start([vast.getvalue()], "vast")),
        (413, client.start([bytes(10**6)], "large")),
        (413, client.post("/learn", content=iter([start, bytes(10**6)]), headers=multipart)),
    ]:
        assert (answer.status_code, type(answer.json()["detail"])) == (status, str), answer.text
    assert client.classes() == ["one", "two"]


def test_a_stalled_upload_holds_its_place_only_so_long(client, monkeypatch):
    monkeypatch.setitem(guard.LIMITS, "/predict", guard.Limit(10**6, 1))
    monkeypatch.setattr(guard, "SILENCE_SECONDS", 2)
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as stalled:
        stalled.sendall(
            b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n"
            b"Expect: 100-continue\r\nContent-Type: multipart/form-data; boundary=b\r\n\r\n"
        )
        assert b" 100 " in stalled.recv(999)
        assert client.predict(ONE).status_code == 429
        assert b" 408 " in stalled.recv(999)
    assert until(lambda: client.predict(ONE).status_code == 200)


def test_connections_that_say_nothing_keep_nobody_out_and_are_closed(client, monkeypatch):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 3)
    with ExitStack() as stack:
        place = ("127.0.0.1", client.base_url.port)
        silent = [stack.enter_context(socket.create_connection(place, 30)) for _ in range(300)]
        silent[-1].sendall(b"GET /health HTTP/1.1\r\n")
        with Client(base_url=client.base_url, trust_env=False) as another:
            assert another.get("/health").status_code == 200
        assert {each.recv(1) for each in silent} == {b""}
