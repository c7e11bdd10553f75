"""The status line at the bottom of a terminal."""

import io
import sys
import time

import jax
import pytest

from grpox.cli import commands
from grpox.cli.main import main
from grpox.runtime import activity, terminal
from grpox.runtime.clock import Clock

ERASE = "\r\x1b[2K"


class Screen(io.StringIO):
    def isatty(self):
        return True

    def wait_for(self, text):
        deadline = time.monotonic() + 30
        while text not in self.getvalue():
            assert time.monotonic() < deadline, self.getvalue()
            time.sleep(0.01)


@pytest.fixture
def open_screen(monkeypatch):
    """A function, since pytest puts its own streams back between a fixture and its test."""

    def open_screen():
        screen = Screen()
        monkeypatch.setattr(sys, "stdout", screen)
        monkeypatch.setattr(sys, "stderr", screen)
        monkeypatch.setenv("TERM", "xterm")
        return screen

    return open_screen


def test_a_command_says_what_it_does_at_once_and_then_erases_that(open_screen, monkeypatch):
    screen = open_screen()

    def train(*_):
        assert "Loading" in screen.getvalue()
        with Clock().phase("sample"):
            screen.wait_for("Sampling")

    monkeypatch.setattr(commands, "run_train", train)
    assert main(["train"]) == 0
    assert screen.getvalue().endswith(ERASE) and sys.stderr is screen


def test_a_quiet_command_and_one_without_a_terminal_show_nothing(open_screen, monkeypatch):
    screen = open_screen()
    monkeypatch.setattr(commands, "run_train", lambda *_: None)
    assert main(["train", "--config.log.quiet"]) == 0
    monkeypatch.setenv("TERM", "dumb")
    assert main(["train"]) == 0
    assert screen.getvalue() == ""


def test_other_output_passes_unchanged_and_an_open_line_is_not_drawn_over(open_screen, monkeypatch):
    screen = open_screen()
    monkeypatch.setattr(terminal, "_SECONDS_BETWEEN_DRAWS", 0.005)
    text = "[red]\t" + "long " * 100 + "\r50%"
    with terminal.status("Loading"):
        print(text, end="", flush=True)
        time.sleep(0.05)
        assert screen.getvalue().endswith(ERASE + text)
        with activity.doing("Saving"):
            print()
            screen.wait_for("Saving")


def test_compiling_is_named_while_it_lasts():
    seen = []

    def function(x):
        seen.append(activity.current())
        return x

    with Clock().phase("update"):
        jax.jit(function)(1.0)
        seen.append(activity.current())
    assert seen == ["Updating the weights (compiling)", "Updating the weights"]
