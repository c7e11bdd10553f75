"""Notices that a run's folder was moved, deleted or made read-only, and makes a new one."""

import contextlib
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import BinaryIO, Self

from grpox.core.errors import UserError, require
from grpox.runs.run_folder import DASHBOARD_ID, LOGS, RunFolder
from grpox.runtime import hosts
from grpox.runtime.files import writing


class FolderGuard:
    """While entered, holds on to all that a new folder would need, apart from a checkpoint.

    Every process makes the same calls, and the first one does the work. A bucket is not watched.

    Args:
        run: the run's folder.
        phase: where the logs and checkpoints go at present: `run`, or a child such as `warm_start`.
    """

    def __init__(self, run: RunFolder, phase: RunFolder) -> None:
        self._run, self._phase = run, phase
        self._descriptor: int | None = None
        self._descriptions: dict[Path, bytes] = {}
        self._logs: dict[Path, BinaryIO] = {}
        self._open_files = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if not self._run.is_in_bucket:
            self._open()
        return self

    def __exit__(self, *_: object) -> None:
        self._open_files.close()

    @hosts.on_leader
    def _open(self) -> None:
        root = self._run.path
        with contextlib.ExitStack() as stack, writing(root):
            self._descriptor = os.open(root, os.O_RDONLY)
            stack.callback(os.close, self._descriptor)
            named = (root / name for name in ("config.json", "wandb_id", DASHBOARD_ID))
            for file in (*named, *(root / "model").rglob("*")):
                if file.is_file():
                    self._descriptions[file.relative_to(root)] = file.read_bytes()
            for file in map(self._phase.log_path, LOGS):  # Once open, they outlive their names.
                self._logs[file.relative_to(root)] = stack.enter_context(file.open("rb"))
            self._open_files = stack.pop_all()

    @hosts.on_leader
    def problem(self) -> str | None:
        """A sentence on why the run cannot go on in its folder, or None if it can."""
        if self._descriptor is None:
            return None
        root, checkpoints = self._run.path, self._phase.path / "checkpoints"
        try:
            if not os.path.samestat(os.fstat(self._descriptor), os.stat(root)):
                return f"The run's folder {root} has been moved or replaced."
            for needed in (checkpoints, *(root / name for name in self._descriptions)):
                os.stat(needed)
        except FileNotFoundError as error:
            return f"{error.filename} has been moved or deleted, and the run needs it."
        except OSError as error:
            return f"The run's folder {root} cannot be reached: {error.strerror}."
        for folder in (root, self._phase.path, checkpoints):
            if not os.access(folder, os.W_OK):
                return f"{folder} has been made read-only, and the run needs to write to it."
        return None

    def replacement(self) -> tuple[RunFolder, RunFolder]:
        """A new run folder with the record, the model's description and the logs; and its phase."""
        run = RunFolder(self._copy_somewhere())
        unseen = f"Not every process can see {run.location}, so nothing could be saved there."
        hosts.on_every_process(lambda: require(run.is_visible(), unseen))
        return run, RunFolder(run.path / self._phase.path.relative_to(self._run.path))

    @hosts.on_leader
    def _copy_somewhere(self) -> Path:
        name = f"{self._run.path.name}-rescued-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        failures = []
        for parent in (self._run.path.parent, Path(os.curdir), Path(tempfile.gettempdir())):
            try:
                self._copy_to(parent / name)
            except OSError as error:
                failures.append(f"{parent} ({error.strerror})")
            else:
                return (parent / name).absolute()
        raise UserError(f"No other folder could be made, in {' or '.join(failures)}.")

    def _copy_to(self, target: Path) -> None:
        target.mkdir()
        for name in (*self._descriptions, *self._logs):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
        for name, content in self._descriptions.items():
            (target / name).write_bytes(content)
        for name, log in self._logs.items():
            # A network file system forgets a file that another machine deletes. The weights matter.
            with (target / name).open("wb") as copy, contextlib.suppress(OSError):
                log.seek(0)
                shutil.copyfileobj(log, copy)
