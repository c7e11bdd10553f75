"""`grpox.check`."""

from typing import Any

from grpox.api import memory, resume, runtime
from grpox.api.train import PathLike, prepare
from grpox.training.run_folder import RunFolder


def check(
    config: Any = None, *, workdir: PathLike | None = None, **settings: Any
) -> dict[str, Any]:
    """Takes `train`'s arguments, checks everything, and describes the run without starting it."""
    folder = RunFolder(workdir) if workdir else None
    experiment, progress = prepare(config, settings, folder)
    with experiment:
        if folder:
            folder.refuse_other_content()
        if folder and resume.has_progress(folder):
            resume.refuse_changes(folder, resume.make_record(experiment))
        policy, task, batch = experiment.learner.policy, experiment.task, experiment.config.batch
        needed = memory.estimate(policy, experiment.abstract_state, experiment.workload)
        if needed.peak > runtime.device_bytes():
            progress.warn(
                f"This will not fit in a device's memory. {memory.advice(needed, policy)}"
            )
        first = [task.prompts.example(i) for i in range(min(len(task.prompts), 10_000))]
        if unread := task.scorer.unreadable_answers(first):
            listed = "".join(f"\n  {row.origin}: {str(row.answer)[-80:]!r}" for row in unread[:20])
            progress.warn(f"{len(unread)} reference answers cannot be read:{listed}")
        return {
            "method": experiment.method.name,
            "model": {
                "name": experiment.model.source.name,
                "parameters": policy.decoder.arch.size,
                "dtype": policy.decoder.dtype,
                "remat": policy.decoder.remat,
            },
            "rewards": dict(zip(task.scorer.names, task.scorer.roles, strict=True)),
            "batch": vars(batch)
            | {
                "completions": batch.prompts * batch.group_size,
                "microbatch_rows": policy.microbatch_rows,
            },
            "prompt_tokens": task.prompts.length_summary(),
            "evaluation_prompts": {
                name: len(own.prompts) for name, own in experiment.evaluated.items()
            },
            "mesh": dict(policy.mesh.shape),
            "gigabytes_per_device": {
                name: round(size / 1e9, 3)
                for name, size in (
                    vars(needed) | {"peak": needed.peak, "available": runtime.device_bytes()}
                ).items()
            },
            "first_prompt": task.prompts.format.render(first[0], policy.tokenizer),
        }
