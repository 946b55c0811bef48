"""Printing names and progress."""

import io
import json
import sys

from everlearn.cli import terminal


def test_no_name_acts_on_the_terminal(capsys):
    terminal.say("a\x1b]0;b\x07\u202ec\r\n[bold]\x9b")
    assert capsys.readouterr().out == "a\\x1b]0;b\\x07\\u202ec\\r\\n[bold]\\x9b\n"


def test_a_name_that_the_terminal_cannot_show_is_spelled_out(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    terminal.say("crème")
    assert sys.stdout.buffer.getvalue().strip() == b"cr\\xe8me"


def test_a_terminal_gets_a_bar_with_the_time_left(run, model, photos, monkeypatch):
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda self: True, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    code, out, err = run("learn", model, photos / "second", "--json")
    assert (code, json.loads(out)["task"]) == (0, 2)
    assert "━" in err
    assert "left" in err
