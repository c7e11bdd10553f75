import io
import sys
import types

from grpox.runs import progress as progress_module
from grpox.runs.progress import Progress
from grpox.runtime.output import printable


def test_printable_spells_out_controls_and_keeps_text():
    assert printable("a\x1b[2J\r\x9b\u202e\ud800") == r"a\x1b[2J\r\x9b\u202e\ud800"
    assert printable("七 [red] 🙂\n\t\\") == "七 [red] 🙂\n\t\\"


def test_quiet_shows_only_warnings_and_each_once(capsys):
    progress = Progress(quiet=True)
    progress.say("hello")
    with progress.phase("Training", 0, 1):
        progress.advance(1, {"reward": 1.0})
        for text in "aab":
            progress.warn(text)
    assert tuple(capsys.readouterr()) == ("", "Warning: a\nWarning: b\n")


def test_plain_lines_are_spaced_and_time_left_ignores_compiling(capsys, monkeypatch):
    clock = types.SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(progress_module, "time", clock)
    progress = Progress(quiet=False)
    with progress.phase("Training", 10, 18):
        for step in range(11, 19):
            clock.monotonic = lambda step=step: 60 + 2 * (step - 11)
            progress.advance(step, {"reward": 0.5, "other": 1})
    assert capsys.readouterr().err.splitlines() == [
        "Training 11/18  reward 0.5  1:00 elapsed",
        "Training 14/18  reward 0.5  0:08 left",
        "Training 17/18  reward 0.5  0:02 left",
        "Training 18/18  reward 0.5  1:14 elapsed",
    ]


def test_a_phase_that_stops_early_shows_its_last_step(capsys):
    progress = Progress(quiet=False)
    with progress.phase("Training", 0, 100):
        progress.advance(1, {})
        progress.advance(2, {}, {"prompt": [{"content": "1+1"}], "completion": "it\nis 2"})
    *_, status, sample = capsys.readouterr().err.splitlines()
    assert status.startswith("Training 2/100")
    assert sample == "  1+1 -> it is 2"


def test_the_line_has_what_a_researcher_watches_and_a_loss_only_without_a_reward(capsys):
    sampled = {"completions/mean_length": 12.25, "completions/clipped_ratio": 0.25, "entropy": 0.5}
    progress = Progress(quiet=False)
    for metrics in (sampled | {"reward": 1.5, "accuracy": 0.75}, {}):
        with progress.phase("Training", 0, 1):
            progress.advance(1, metrics | {"loss": 2.0, "grad_norm": 3.0})
    assert [line.split("  ")[1:-1] for line in capsys.readouterr().err.splitlines()] == [
        ["reward 1.5", "accuracy 75%", "length 12.2", "cut off 25%", "entropy 0.5", "grad norm 3"],
        ["loss 2", "grad norm 3"],
    ]


def test_on_a_terminal_model_text_stays_text(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    progress = Progress(quiet=False)
    with progress.phase("Training", 0, 2):
        progress.say("[/bold] :smile:")
        progress.advance(2, {"loss": 0.25}, {"prompt": "p", "completion": "[red]x\x1b]0;title\a"})
    shown = terminal.getvalue()
    for text in ("━", "2/2", "loss 0.25", "[/bold] :smile:", r"[red]x\x1b]0;title\x07"):
        assert text in shown
    assert "\x1b]" not in shown
