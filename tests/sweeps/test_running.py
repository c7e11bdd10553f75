"""What a terminal shows of the runs that are under way."""

import contextlib
import io

from rich.console import Console

from grpox.runs.progress import Progress
from grpox.runs.run_folder import RunFolder
from grpox.sweeps import jobs
from tests.analysis.support import write_run


def test_the_running_job_is_shown_with_its_latest_whole_step(tmp_path, monkeypatch):
    panels, screens = [], []

    def status(doing, above):
        panels.append(above)
        return contextlib.nullcontext()

    def look():
        console = Console(file=io.StringIO())
        console.print(panels[0]())
        screens.append(console.file.getvalue())

    def train(job):
        look()
        write_run(job.folder.path, {3: 0.5}, settings={"steps": 9})
        with job.folder.log_path("metrics").open("a") as log:
            log.write('{"step": 4, "rew')
        look()
        return jobs.Outcome()

    monkeypatch.setattr(jobs.terminal, "status", status)
    monkeypatch.setattr(jobs, "_finish", train)
    queue = [jobs.Job(f"[{name}], seed 0", RunFolder(tmp_path / name), {}) for name in "ab"]
    jobs.Runner(1, Progress(quiet=True), show_running=True).finish("Runs", queue)
    look()
    states = ("starting", "step 3/9  reward 0.5")
    assert screens == [*(f"  [{name}], seed 0: {state}\n" for name in "ab" for state in states), ""]
