"""Encrypted streams, whose server must be trusted before it gets the password."""

import subprocess
from contextlib import closing

import pytest
from helpers.cameras import Camera, refused, watched
from helpers.loopback import until
from helpers.marks import on_linux

from everlearn import EverlearnError, Learner


def self_signed(path, name):
    """A file of the key and the certificate, and one of the certificate alone."""
    public, kind = path.with_suffix(".crt"), "IP" if name[0].isdigit() else "DNS"
    words = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", path, "-out", public]
    words += ["-subj", f"/CN={name}", "-addext", f"subjectAltName={kind}:{name}"]
    subprocess.run(["openssl", *words], check=True, capture_output=True)
    path.write_text(path.read_text() + public.read_text())
    return path, public


ENCRYPTED = [("https", None), ("https", "snapshot"), ("rtsps", None)]


@on_linux
@pytest.mark.parametrize(("scheme", "quirk"), ENCRYPTED)
def test_no_password_goes_to_a_server_that_is_not_trusted(scheme, quirk, model, run, tmp_path):
    own, _ = self_signed(tmp_path / "own.pem", "127.0.0.1")
    _, other = self_signed(tmp_path / "other.pem", "127.0.0.1")
    with closing(Camera(scheme, quirk, own)) as camera:
        with pytest.raises(EverlearnError, match="not trusted"):
            next(Learner.load(model).watch(camera.url))
        assert "--trust" in refused(run, model, camera.url)
        assert "not trusted" in refused(run, model, camera.url, "--trust", other)
        assert camera.logins == 0
    assert "PEM" in refused(run, model, camera.url, "--trust", model)


@on_linux
@pytest.mark.parametrize(("scheme", "quirk"), ENCRYPTED)
def test_a_cameras_own_certificate_is_trusted_and_no_later_one(
    scheme, quirk, model, monkeypatch, caplog, tmp_path
):
    own, public = self_signed(tmp_path / "own.pem", "IPCamera")
    other, _ = self_signed(tmp_path / "other.pem", "IPCamera")
    with closing(Camera(scheme, quirk, own)) as camera:
        url = camera.url.replace("live?", "live.jpg?") if quirk else camera.url
        with watched(model, url, monkeypatch, trust=public) as comes:
            comes("red")
            camera.state = "down"
            comes(None)
            camera._tls.load_cert_chain(other)
            until(lambda: not camera.clients)
            logins, tries, camera.state = camera.logins, caplog.text.count("Lost"), "running"
            until(lambda: caplog.text.count("Lost") > tries + 1)
        assert camera.logins == logins


@on_linux
def test_the_systems_authorities_are_trusted_for_their_own_names(model, run, monkeypatch, tmp_path):
    right, wrong = (self_signed(tmp_path / f"{at}.pem", at) for at in ("127.0.0.1", "IPCamera"))
    (tmp_path / "system").write_text(right[1].read_text() + wrong[1].read_text())
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "system"))
    with closing(Camera("https", None, right[0])) as camera:
        assert next(Learner.load(model).watch(camera.url)).label == "red"
    with closing(Camera("https", None, wrong[0])) as camera:
        assert "mismatch" in refused(run, model, camera.url)
