"""The commands of the command line, and the arguments of each."""

import argparse
from typing import Any

import grpox
from grpox.cli import flags

# These commands take `--config.KEY=VALUE` too, which `flags.split_settings` reads.
WITH_SETTINGS = (
    *("train", "fit", "check", "eval", "sample", "versus"),
    *("data", "score", "explain", "sweep", "probe"),
)
_DESCRIPTION = "Group-relative reinforcement learning for language models, in JAX."
_SETTINGS_HELP = "Any setting can be given as --config.KEY=VALUE; docs/configuration.md lists them."
_MODEL_HELP = "a hub id, a folder, or RUN[:STEP|:best]"
_DATA_HELP = "a file, a hub id or a built-in task"

# The flags that several commands have, each with its keywords for `add_argument`.
_SHARED_FLAGS: dict[str, dict[str, Any]] = {
    "--config": {"metavar": "FILE.py", "help": "a file with get_config()"},
    "--model": {"help": _MODEL_HELP},
    "--data": {"help": _DATA_HELP},
    "--reward": {
        "action": "append",
        "help": "a built-in, FILE.py:NAME or a scorer's folder; repeatable",
    },
    "--environment": {"help": "a built-in or FILE.py:CLASS, for several turns"},
    "--tool": {"action": "append", "dest": "tools", "help": "FILE.py:NAME; repeatable"},
    "--flow": {"metavar": "FILE.py:NAME", "help": "a flow model"},
    "--method": {"help": "NAME or FILE.py:NAME, or several joined by +"},
    "--teacher": {"metavar": "MODEL", "help": "the model to distil from"},
    "--steps": {"help": "the last step"},
    "--callback": {"action": "append", "dest": "callbacks", "help": "FILE.py:NAME; repeatable"},
    "--workdir": {"metavar": "DIR", "help": "the run's folder; an existing run resumes"},
    "--profile": {"action": "store_true", "help": "write a JAX trace of one step"},
    "--distributed": {
        "nargs": "?",
        "const": "auto",
        "metavar": "HOST:PORT",
        "help": "join other processes: those that JAX finds, or the first one at this address",
    },
    "--process": {"metavar": "I/N", "help": "with an address: this process, from 0"},
    "--json": {"action": "store_true", "help": "print JSON"},
}
_ALIASES = {"--model": ("--init-from",)}
_MIXTURE_FLAG: dict[str, Any] = {"action": flags.Sources, "help": f"{_DATA_HELP}; repeat to mix"}
_JUDGE_FLAGS = ("--reward", "--environment", "--tool")
_TASK_FLAGS = ("--data", *_JUDGE_FLAGS)
_RUN_FLAGS = ("--steps", "--callback", "--workdir", "--profile")
_TRAIN_FLAGS = (
    "--config",
    "--model",
    *_JUDGE_FLAGS,
    "--flow",
    "--method",
    "--teacher",
    *_RUN_FLAGS,
)
_CLUSTER_FLAGS = ("--distributed", "--process")


def make_parser() -> argparse.ArgumentParser:
    """The parser of all commands. The one that is chosen becomes `command`."""
    parser = argparse.ArgumentParser(prog="grpox", description=_DESCRIPTION, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"grpox {grpox.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *shared_flags: str) -> argparse.ArgumentParser:
        epilog = _SETTINGS_HELP if name in WITH_SETTINGS else None
        subparser = commands.add_parser(
            name, help=summary, description=summary, epilog=epilog, allow_abbrev=False
        )
        subparser.register("action", None, flags.OneValue)  # The action of a flag that names none.
        for flag in shared_flags:
            subparser.add_argument(flag, *_ALIASES.get(flag, ()), **_SHARED_FLAGS[flag])
        return subparser

    summary = "Train, or resume a run. With no arguments: the embedded default."
    train = command("train", summary, *_TRAIN_FLAGS, *_CLUSTER_FLAGS)
    train.add_argument("--data", **_MIXTURE_FLAG)

    summary = "Fit a scorer to preferences, or resume. Its folder is then a --reward."
    fit = command("fit", summary, "--config", "--model", "--data", *_RUN_FLAGS, *_CLUSTER_FLAGS)
    fit.add_argument("--kind", help="bradley_terry (the default), advantage_model or ranker")

    summary = "Check train's arguments and show the run, without training."
    check = command("check", summary, *_TRAIN_FLAGS, "--json")
    check.add_argument("--data", **_MIXTURE_FLAG)
    check.add_argument("--devices", metavar="KIND:COUNT", help="plan for these, as in h100:8")
    check.add_argument(
        "--compile", action="store_true", help="with --devices: ask NVIDIA's compiler for memory"
    )
    check.add_argument(
        "--lengths",
        metavar="KEY=N,...",
        help="with --devices: the mean tokens to assume, as in prompt=150,completion=900",
    )

    summary = "pass@k of a model or a run, or a scorer's accuracy."
    evaluate = command(
        "eval", summary, "--config", "--model", *_TASK_FLAGS, "--flow", *_CLUSTER_FLAGS, "--json"
    )
    evaluate.add_argument("--output", metavar="FILE", help="write every completion, as JSON Lines")
    evaluate.add_argument("--plot", metavar="FILE.html", help="write a scorer's reliability plot")

    summary = "Print a model's or a run's completions of a prompt or a file, or chat with it."
    sample = command("sample", summary, "--config", "--model", "--data", "--json")
    sample.add_argument("text", metavar="PROMPT", nargs="?", help="a user's question")
    sample.add_argument("--chat", action="store_true", help="reply to each line that you type")
    sample.add_argument("--samples", metavar="N", type=int, default=1, help="for each prompt")
    sample.add_argument("--limit", metavar="N", type=int, help="only the first rows of --data")

    summary = "Win, lose and tie rates of one model against another."
    versus = command("versus", summary, "--config", *_TASK_FLAGS, "--json")
    versus.add_argument("first", metavar="MODEL", help=_MODEL_HELP)
    versus.add_argument("second", metavar="OTHER", help="the same; --reward is the judge")
    versus.add_argument("--forget", metavar="DATA", help="a second set, of skills not trained on")
    versus.add_argument("--tie", type=float, default=0.0, help="scores this close tie")

    export = command("export", "Write a run's weights as a Transformers checkpoint.")
    export.add_argument("run", metavar="RUN", help="a run folder, or RUN:STEP or RUN:best")
    export.add_argument("out", metavar="OUT", help="a new folder")
    export.add_argument("--adapter-only", action="store_true", help="a LoRA adapter for PEFT")
    export.add_argument(
        "--push",
        metavar="OWNER/NAME",
        help="upload it to the hub with a card; a new repository is private",
    )
    export.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")

    data = command("data", "Print a data set's rows as training will see them.", "--config")
    data.add_argument("file", metavar="FILE", help=_DATA_HELP)

    score = command("score", "Score ready-made completions.", "--config", "--reward")
    score.add_argument("file", metavar="FILE", help="rows with a completion")

    command("methods", "List the methods.", "--json")

    summary = "Show a method's parts and settings, and how it differs from GRPO."
    explain = command("explain", summary, "--json")
    explain.add_argument("spec", metavar="METHOD")
    explain.add_argument("--rewards", metavar="1,0,0,0", help="show the advantages of this group")

    sweep = command("sweep", "Run arms over seeds, and say which beat the baseline.")
    sweep.add_argument("file", metavar="FILE.py", help="a file with get_sweep()")
    sweep.add_argument("--workdir", metavar="DIR", help="by default sweeps/FILE; a sweep resumes")
    sweep.add_argument("--shard", metavar="I/N", default="0/1", help="this job's part, from 0")
    sweep.add_argument("--workers", type=int, help="processes that train side by side")

    summary = "Test which of GRPO's failures a method cures."
    probe = command("probe", summary, "--config", "--model", "--json")
    probe.add_argument("spec", metavar="METHOD", nargs="?", help=_SHARED_FLAGS["--method"]["help"])
    chosen = probe.add_mutually_exclusive_group()
    chosen.add_argument("--all", action="store_true", help="every probe, and not the default set")
    chosen.add_argument(
        "--only", metavar="NAME", action="append", help="a probe or FILE.py:NAME; repeatable"
    )
    chosen.add_argument("--list", action="store_true", help="name the probes, and run nothing")
    probe.add_argument("--workdir", metavar="DIR", default="runs/probes", help="keeps all runs")
    probe.add_argument(
        "--seeds", metavar="N", type=int, help="2 to 500, in place of each probe's own"
    )
    probe.add_argument(
        "--learning-rate", metavar="RATE", type=float, action="append", help="to search; repeatable"
    )
    probe.add_argument("--workers", type=int, help="processes that train side by side")

    report = command("report", "Write the report of a run or a sweep, or compare several runs.")
    report.add_argument("folders", metavar="FOLDER", nargs="+", help="a run, a sweep, or several")
    report.add_argument("--output", metavar="DIR", help="where the tables and figures are written")
    report.add_argument("--baseline", metavar="ARM", help="compare every arm with this one")
    report.add_argument("--metric", help="what verdicts rest on, such as pass@8")
    report.add_argument("--better", choices=("higher", "lower"), help="for that metric")
    report.add_argument("--margin", type=float, help="an arm that loses less is as good")
    report.add_argument(
        "--figure", metavar="METRIC", action="append", help="draw its curves too; repeatable"
    )

    summary = "Check and time grpox on the devices at hand, offline."
    selftest = command("selftest", summary, "--json")
    selftest.add_argument("--output", metavar="FILE", help="by default grpox-selftest.json")
    return parser
