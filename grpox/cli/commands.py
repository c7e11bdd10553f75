"""What each command does with its arguments. `main` calls `run_<command>`.

Each function gets the parsed flags, and the `--config.KEY=VALUE` settings. It returns the exit
status, or None for 0. It imports what only it needs, so that the other commands start fast.
"""

import dataclasses
import json
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import grpox
from grpox.cli import display
from grpox.cli.description import print_description
from grpox.config import resolve
from grpox.config.mixture import named_sources
from grpox.config.resolve import Tree
from grpox.core.errors import UserError, require
from grpox.runs.logs import json_line
from grpox.runs.run_folder import RunFolder
from grpox.runtime import output
from grpox.runtime.files import replacing
from grpox.runtime.output import printable


def run_train(args: Namespace, settings: Tree) -> None:
    run = grpox.train(_given(args, settings), workdir=args.workdir)
    display.print_gains(run.evaluations)
    print(f"Report: {run.workdir / 'report.html'}")


def run_fit(args: Namespace, settings: Tree) -> None:
    run = grpox.fit(_given(args, settings), kind=args.kind, workdir=args.workdir)
    if run.evaluations:
        display.print_evaluation(run.evaluations[-1])
    print(f"Report: {run.workdir / 'report.html'}\nUse it with --reward {run.workdir}")


def run_check(args: Namespace, settings: Tree) -> None:
    if args.devices:
        _leave_accelerators_alone()
    description = grpox.check(
        _given(args, settings),
        workdir=args.workdir,
        devices=args.devices,
        compile=args.compile,
        lengths=None if args.lengths is None else _read_lengths(args.lengths),
    )
    if args.json:
        print(json_line(description))
    else:
        print_description(description)


def run_eval(args: Namespace, settings: Tree) -> None:
    from grpox.runtime import hosts

    for flag, name in (("--output", args.output), ("--plot", args.plot)):
        require(not (name and Path(name).exists()), f"{name} exists. Choose another {flag}.")
    if args.plot:
        from grpox.models.scorer_folder import holds_scorer

        model = resolve.flatten(_given(args, settings)).get("model.name", "")
        require(
            holds_scorer(Path(model).expanduser()), "--plot needs a scorer's folder as --model."
        )
    metrics, rows = grpox.evaluate(args.config, **_flags(args, settings))
    if not hosts.is_leader():
        return
    if args.json:
        print(json_line(metrics))
    else:
        display.print_evaluation(metrics)
    if args.output:
        with replacing(Path(args.output)) as file:
            file.writelines(json_line(row).encode() + b"\n" for row in rows)
    if args.plot:
        _write_calibration_page(Path(args.plot), rows)


def run_sample(args: Namespace, settings: Tree) -> None:
    if args.chat:
        from grpox.cli.chat import chat

        require(
            not (args.text or args.data or args.json or args.limit) and args.samples == 1,
            "--chat takes no PROMPT, --data, --json, --samples or --limit.",
        )
        chat(_given(args, settings))
        return
    given = _flags(args, settings)
    rows = grpox.sample(args.text, args.config, samples=args.samples, limit=args.limit, **given)
    if args.json or args.text is None:
        print("\n".join(map(json_line, rows)))
    else:
        display.print_completions(rows)


def run_versus(args: Namespace, settings: Tree) -> None:
    given = _flags(args, settings)
    sets = grpox.versus(
        args.first, args.second, args.config, forget=args.forget, tie=args.tie, **given
    )
    if args.json:
        print(json_line(sets))
    else:
        display.print_win_rates(sets)


def run_export(args: Namespace, settings: Tree) -> None:
    _leave_accelerators_alone()
    options = {"adapter_only": args.adapter_only, "dtype": args.dtype, "push": args.push}
    print(grpox.export(args.run, args.out, **options))
    if args.push:
        output.say(f"Pushed to {args.push} on the hub.")


def run_data(args: Namespace, settings: Tree) -> None:
    from grpox.data.images.rows import with_images
    from grpox.data.prompts.prompt_set import PromptFormat
    from grpox.data.sources import load_examples

    config = resolve.resolve(_given(args, settings))
    prompt_format = PromptFormat(**vars(config.prompt))
    examples = load_examples(
        args.file,
        split=config.data.split,
        prompt_column=config.data.prompt_column,
        answer_column=config.data.answer_column,
        prompt_required=prompt_format.template is None,
        template=prompt_format.template,
    )
    for example in with_images(examples, config.data.images):
        row = {**example.columns, "prompt": prompt_format.body(example), "answer": example.answer}
        print(json_line(row))


def run_score(args: Namespace, settings: Tree) -> None:
    from grpox.cli.score import print_scores

    print_scores(args.file, resolve.resolve(_given(args, settings)))


def run_methods(args: Namespace, settings: Tree) -> None:
    from grpox.cli.methods import list_methods

    list_methods(args.json)


def run_explain(args: Namespace, settings: Tree) -> None:
    from grpox.cli.methods import explain

    method = resolve.resolve(resolve.read(settings)).method
    part_settings = {key: value for key, value in method.items() if key != "name"}
    explain(args.spec, part_settings, args.rewards, args.json)


def run_sweep(args: Namespace, settings: Tree) -> int:
    comparison = grpox.sweep(
        args.file,
        workdir=args.workdir or _default_sweep_folder(args.file),
        shard=args.shard,
        workers=args.workers,
        **settings,
    )
    print(printable(comparison.summary()))
    return 1 if comparison.failures else 0


def run_probe(args: Namespace, settings: Tree) -> None:
    if args.list:
        _list_probes(args.json)
        return
    require(args.spec, "Name a method, as in `grpox probe dapo` or `grpox probe mine.py:MINE`.")
    profile = grpox.probe(
        args.spec,
        _given(args, settings),
        probes=args.only or ("all" if args.all else "default"),
        workdir=args.workdir,
        seeds=args.seeds,
        learning_rates=args.learning_rate,
        workers=args.workers,
    )
    if args.json:
        print(json.dumps([dataclasses.asdict(result) for result in profile.results]))
    else:
        print(printable(profile.summary()))


def run_report(args: Namespace, settings: Tree) -> None:
    from grpox.analysis.report import write_run_report

    run = RunFolder(args.folders[0])
    names = "output", "baseline", "metric", "better", "margin"
    options = {name: getattr(args, name) for name in names}
    has_options = any(value is not None for value in (*options.values(), args.figure))
    if len(args.folders) == 1 and run.exists() and not has_options:
        write_run_report(run)
        run.upload()
        print(run.workdir / "report.html")
    else:
        comparison = grpox.report(*args.folders, figures=args.figure or (), **options)
        print(printable(comparison.summary()))


def run_selftest(args: Namespace, settings: Tree) -> int:
    from grpox.selftest import command

    return command.run(args.output, as_json=args.json)


def _list_probes(as_json: bool) -> None:
    from grpox.probes.registry import DEFAULT, PUBLISHED, find_probe

    failures = {name: find_probe(name).failure for name in PUBLISHED}
    if as_json:
        rows = [{"probe": n, "failure": f, "default": n in DEFAULT} for n, f in failures.items()]
        print(json.dumps(rows))
        return
    for name, failure in failures.items():
        print(f"{name:16}{failure}{'' if name in DEFAULT else ' (with --all)'}")


def _write_calibration_page(path: Path, rows: list[dict[str, Any]]) -> None:
    from grpox.analysis.calibration import reliability_plots
    from grpox.analysis.figures import templates

    page = templates().get_template("plots.html")
    with replacing(path) as file:
        file.write(page.render(name="Calibration", charts=reliability_plots(rows)).encode())


def _default_sweep_folder(spec: str) -> Path:
    """`sweeps/FILE_ARGUMENT` for `FILE.py:ARGUMENT`, with `_` in place of any unsafe character."""
    name = re.sub(r"\.py(?=:|$)", "", Path(spec).name)
    return Path("sweeps", re.sub(r"[^\w+=,-]", "_", name))


def _read_lengths(text: str) -> dict[str, float]:
    try:
        pairs = [pair.split("=") for pair in text.split(",")]
        return {name.strip(): float(value) for name, value in pairs}
    except ValueError:
        raise UserError(
            f"--lengths {text}: write KEY=NUMBER with commas between, as in "
            "prompt=150,completion=900."
        ) from None


def _leave_accelerators_alone() -> None:
    """Keeps JAX on the CPU, since a run on this machine may be using the accelerators."""
    import jax

    jax.config.update("jax_platforms", "cpu")


def _given(args: Namespace, settings: Tree) -> Tree:
    """The settings of the config file, with those of the flags on top."""
    from_file = resolve.read(args.config)
    if getattr(args, "data", None) and isinstance(from_file.get("data"), dict):
        from_file["data"].pop("source", None)  # The flags replace a mixture, and do not add to it.
    return resolve.overridden(from_file, _flags(args, settings))


def _flags(args: Namespace, settings: Tree) -> Tree:
    """The settings of short flags such as `--model`, with those of `--config.KEY` on top."""
    short = {
        key: value
        for name, key in resolve.SHORT_FORMS.items()
        if (value := getattr(args, name, None)) is not None
    }
    if isinstance(short.get("data.source"), list):
        short["data.source"] = named_sources(short["data.source"])
    if getattr(args, "profile", False):
        short["log.profile"] = True
    return resolve.merge(resolve.read(short), resolve.read(settings))
