"""What a run is called on its page and on dashboards."""

import dataclasses
import urllib.parse

from grpox.analysis.sweep_folder import SweepFolder
from grpox.runs.run_folder import RunFolder


@dataclasses.dataclass(frozen=True)
class RunName:
    """A run's name, which in a sweep follows from its place there.

    Attributes:
        title: its folder's name, or in a sweep its arm and seed, as in "dapo, seed 1".
        sweep: the name of the sweep's folder, or "" if the run belongs to none.
        sweep_link: the address of the sweep's page, relative to the run's.
    """

    title: str
    sweep: str = ""
    sweep_link: str = ""


def name_of(folder: RunFolder) -> RunName:
    """A sweep keeps its runs in `runs/ARM/seed_N`, and those of a search under `search/ARM`."""
    path = folder.path
    for sweep in path.parents[2:4]:
        kind, arm, *rest = path.relative_to(sweep).parts
        if kind in ("runs", "search") and SweepFolder(sweep).exists():
            words = [urllib.parse.unquote(arm), *(part.replace("_", " ") for part in rest)]
            return RunName(", ".join(words), sweep.name, "../" * (len(rest) + 2) + "report.html")
    return RunName(path.name)
