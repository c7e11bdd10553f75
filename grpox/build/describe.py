"""Describes a run or a plan as the dictionary that `grpox check` shows."""

import math
from collections.abc import Mapping
from typing import Any

import jax

from grpox.build.context import Warn
from grpox.build.flows import FlowBackbone
from grpox.build.plan import Plan, compile_plan, lower_plan
from grpox.build.sizing import lacks_room_for_cache, scorer_bytes
from grpox.build.spec import RunSpec
from grpox.planning import advice, gpu_compiler, lengths, memory, rates, timing
from grpox.runtime.hardware import Hardware
from grpox.runtime.redaction import to_json_types

Description = dict[str, Any]

_SLOWEST = 2  # The top of a range of time, as a multiple of the time when all goes well.


def describe_run(spec: RunSpec, warn: Warn) -> Description:
    """A run on the devices at hand: its sizes, its memory, its rewards and its prompts."""
    devices = spec.backbone.context.hardware
    if isinstance(spec.backbone, FlowBackbone):
        description = _outline(spec, devices, _flow_model(spec, spec.backbone))
        description["paths"] = _flow_paths(spec, spec.backbone)
    else:
        description = _outline(spec, devices, _language_model(spec))
        description |= _memory(spec, devices, warn)
    rewards = spec.task.scorer if spec.task else None
    return description | {
        "rewards": dict(zip(rewards.names, rewards.roles, strict=True)) if rewards else {},
        "prompt_tokens": spec.prompts.length_summary(),
        "evaluation_prompts": {name: len(task.prompts) for name, task in spec.eval_tasks.items()},
        "first_prompt": spec.prompts.text(0),
    }


def describe_lowered(plan: Plan, warn: Warn) -> Description:
    """A plan, with grpox's estimate of its memory and the names of its lowered programs."""
    description = _outline(plan, plan.hardware, _language_model(plan))
    description |= _memory(plan, plan.hardware, warn)
    return description | {"lowered": {plan.hardware.platform: list(lower_plan(plan, warn))}}


def describe_compiled(plan: Plan, warn: Warn) -> Description:
    """A plan after NVIDIA's compiler, whose figure of memory decides whether it fits."""
    plan, compiled = compile_plan(plan, warn)
    programs = {name: gpu_compiler.program_memory(program) for name, program in compiled.items()}
    compiler_peak = gpu_compiler.step_peak(programs, plan.learner.policy, plan.abstract_state)

    description = _outline(plan, plan.hardware, _language_model(plan))
    description |= _memory(plan, plan.hardware, warn, compiler_peak)
    return description | {"lowered": {"cuda": list(programs)}, "compiled": programs}


def describe_time(plan: Plan, stated_lengths: Mapping[str, float]) -> Description:
    """An estimate of a plan's time, with what it assumes. `lengths.assume` takes the lengths."""
    config, policy, workload = plan.config, plan.learner.policy, plan.workload
    assumed = lengths.assume(stated_lengths, policy.longest_prompt, workload.max_new_tokens)
    device = rates.of_devices(plan.hardware, policy.decoder.dtype, plan.mesh.shape["tensor"])
    step = timing.estimate(plan.learner, plan.abstract_state, workload, assumed, device)

    steps = config.steps
    if config.token_budget:
        step_tokens = workload.rows * assumed.completions.mean
        steps = min(steps, math.ceil(config.token_budget / step_tokens))
    phases = {"sample": step.sample, "update": step.update}
    return {
        "decode_rows": step.decode_rows,
        "passes_per_step": {"decode": step.decode_passes, "training": step.training_passes},
        "step_seconds": _ranges(phases, 1),
        "run_hours": _ranges(phases, steps / 3600),
        "assumptions": {
            "steps": steps,
            "prompt_tokens": round(assumed.prompts.mean),
            "completion_tokens": round(assumed.completions.mean),
            "spread": assumed.completions.spread,
            "rates": device.source,
            "teraflop_per_second": _rounded(device.flop / 1e12),
            "memory_gigabytes_per_second": _rounded(device.memory_bytes / 1e9),
            "efficiency": dict(vars(device.efficiency)),
        },
    }


def _ranges(phase_seconds: Mapping[str, float], factor: float) -> Description:
    """The `low` and `high` of the phases' sum, and under its name the range of each phase."""

    def as_range(seconds: float) -> Description:
        low = _rounded(factor * seconds)
        return {"low": low, "high": _SLOWEST * low}

    by_phase = {name: as_range(seconds) for name, seconds in phase_seconds.items()}
    return as_range(sum(phase_seconds.values())) | by_phase


def _rounded(number: float) -> float:
    """To three significant digits."""
    return float(f"{number:.3g}")


def _outline(run: RunSpec | Plan, devices: Hardware, model: Description) -> Description:
    policy, batch, group_size = run.learner.policy, run.config.batch, run.workload.group_size
    return {
        "method": run.learner.method.name,
        "method_settings": to_json_types(
            {part.name: vars(part) for part in run.learner.method.parts if part.active()}
        ),
        "duration": {
            "steps": run.config.steps,
            "token_budget": run.config.token_budget,
            "warm_start_steps": run.config.warm_start.steps,
        },
        "model": model | {"trained": _count(run.abstract_state.params)},
        "optimizer": _optimizer(run),
        "batch": {
            **vars(batch),
            "group_size": group_size,
            "completions": batch.prompts * group_size,
            "microbatch_rows": policy.microbatch_rows,
        },
        "devices": {
            "platform": devices.platform,
            "kind": devices.kind,
            "count": devices.count,
            "jax": jax.__version__,
        },
        "mesh": dict(policy.mesh.shape),
    }


def _count(weights: Mapping[str, Any]) -> int:
    return sum(math.prod(weight.shape) for weight in weights.values())


def _optimizer(run: RunSpec | Plan) -> Description:
    """Its learning rate is None if the user's own optimiser brings one."""
    settings = run.config.optimizer
    has_own_rate = run.learner.optimizer.has_own_rate
    return {
        "name": "your own" if has_own_rate else to_json_types(settings.name),
        "learning_rate": None if has_own_rate else settings.learning_rate,
        "schedule": settings.schedule,
        "warmup_steps": settings.warmup_steps,
        "clip_norm": settings.clip_norm,
    }


def _language_model(run: RunSpec | Plan) -> Description:
    policy = run.learner.policy
    return {
        "name": run.config.model.name,
        "parameters": policy.size,
        "total": sum(map(math.prod, policy.decoder.arch.shapes.values())),
        "dtype": policy.decoder.dtype,
        "remat": policy.decoder.remat,
        "attention": policy.decoder.attention,
    }


def _memory(
    run: RunSpec | Plan, devices: Hardware, warn: Warn, compiler_peak: int | None = None
) -> Description:
    """The memory of one device, and whether the run fits, with a warning if it does not.

    The compiler's peak decides that where there is one, and otherwise grpox's own estimate does.
    Nor does a run fit if it leaves no room for a cache, of which building it has warned.
    """
    policy, state, config = run.learner.policy, run.abstract_state, run.config
    workload = run.workload.under(run.learner.method)
    other_bytes = scorer_bytes(config, devices) + run.learner.other_bytes
    estimate = memory.estimate(policy, state, workload, other_bytes)
    sizes = vars(estimate) | {"peak": estimate.peak, "available": devices.bytes}
    if compiler_peak is None:
        peak, problem = estimate.peak, "This will not fit in a device's memory."
    else:
        sizes["compiler_peak"] = peak = compiler_peak + estimate.other_models
        problem = f"By the compiler, a step needs {peak / 1e9:.1f} GB and will not fit."
    if peak > devices.bytes:
        warn(f"{problem} {advice.to_fit(estimate, policy, state, workload)}")
    samples = isinstance(run, Plan) or run.task is not None
    is_starved = samples and lacks_room_for_cache(policy, workload, config)
    fits = peak <= devices.bytes and not is_starved
    gigabytes = {name: _gigabytes(size) for name, size in sizes.items()}
    return {"gigabytes_per_device": gigabytes, "fits": fits}


def _flow_model(spec: RunSpec, backbone: FlowBackbone) -> Description:
    return {
        "name": backbone.model.name,
        "parameters": spec.learner.policy.size,
        "total": spec.learner.policy.size,
    }


def _flow_paths(spec: RunSpec, backbone: FlowBackbone) -> Description:
    workload = spec.workload
    path_bytes = (workload.max_new_tokens + 1) * backbone.flow.dimensions * 4  # In float32.
    return {
        "shape": list(backbone.flow.shape),
        "steps": workload.max_new_tokens,
        "noise_level": spec.config.sampler.temperature,
        "gigabytes_per_batch": _gigabytes(workload.prompts * workload.group_size * path_bytes),
    }


def _gigabytes(size: int) -> float:
    return round(size / 1e9, 3)
