"""`everlearn serve`: where it listens, and for whom."""

import errno
import socket

import pytest

from everlearn.cli.serve import _listening


@pytest.mark.parametrize(
    ("words", "advice"), [(["--host", "0.0.0.0"], "EVERLEARN_TOKEN"), (["--token", "short"], "16")]
)
def test_it_is_never_open_to_others_without_a_good_token(run, tmp_path, words, advice, monkeypatch):
    monkeypatch.delenv("EVERLEARN_TOKEN", raising=False)
    monkeypatch.setattr(socket, "create_server", None)
    status, _, noted = run("serve", tmp_path / "model", *words)
    assert (status, advice in noted) == (2, True)


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_all_addresses_of_ipv6_include_those_of_ipv4():
    with _listening("::", 0) as listener, socket.socket() as caller:
        caller.connect(("127.0.0.1", listener.getsockname()[1]))
        accepted, (address, *_) = listener.accept()
        accepted.close()
    assert address == "::ffff:127.0.0.1"


def test_a_machine_without_ipv6_is_told_what_to_use(run, model, monkeypatch):
    def unsupported(*_, **__):
        raise OSError(errno.EAFNOSUPPORT, "Address family not supported by protocol")

    monkeypatch.setattr(socket.socket, "__init__", unsupported)
    status, _, noted = run("serve", model, "--host", "::1")
    assert (status, "no IPv6" in noted, "127.0.0.1" in noted) == (1, True, True)
