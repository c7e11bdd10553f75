"""Prints what `grpox.check` returns, in the words that a user of PyTorch knows."""

from collections.abc import Iterator, Mapping
from typing import Any

from grpox.runtime.output import printable

Entry = Mapping[str, Any]

_MEMORY_PARTS = {
    "state": "weights and optimiser state",
    "other_models": "other models",
    "gradients": "gradients",
    "activations": "activations",
    "gathered_weights": "weights gathered by FSDP",
    "sampling_weights": "the sampler's copy of the weights",
    "cache": "KV cache",
    "sampling_scratch": "the sampler's activations",
}


def print_description(description: Entry) -> None:
    """Prints a line for each subject, then any estimate of time, then the first prompt."""
    lines = list(_lines(description))
    width = max(len(label) for label, _ in lines) + 2
    for label, text in lines:
        print(printable(f"{label and label + ':':<{width}}{text}"))
    if "step_seconds" in description:
        print(_time(description))
    if "first_prompt" in description:
        print(printable(f"The first prompt, as the model sees it:\n{description['first_prompt']}"))


def _lines(description: Entry) -> Iterator[tuple[str, str]]:
    """Each line's label and text. A line without a label goes on from the one before."""
    model, batch = description["model"], description["batch"]
    yield "Method", description["method"]
    for part, settings in description["method_settings"].items():
        if settings:
            listed = ", ".join(f"{key}={value}" for key, value in settings.items())
            yield "", f"{part}: {listed}"
    yield "Duration", _duration(description["duration"])
    yield "Model", _model(model)
    yield "Parameters", _parameters(model)
    yield "Optimiser", _optimizer(description["optimizer"])
    yield "Batch", f"{batch['prompts']:,} prompts x {batch['group_size']:,} completions a step"
    if batch["microbatch_rows"]:
        yield "", f"micro-batches of {batch['microbatch_rows']:,} full-length completions a device"
    yield "Platform", _platform(description["devices"])
    yield "Parallelism", _parallelism(description["mesh"])
    if "gigabytes_per_device" in description:
        yield from _memory(description["gigabytes_per_device"], description["fits"])
    if paths := description.get("paths"):
        yield "Paths", _paths(paths)
    yield from _programs(description)
    if "prompt_tokens" in description:
        yield from _data(description)


def _duration(duration: Entry) -> str:
    text = f"{duration['steps']:,} steps"
    if duration["token_budget"]:
        text += f" or {duration['token_budget']:,} sampled tokens, whichever comes first"
    if duration["warm_start_steps"]:
        text += f", after {duration['warm_start_steps']:,} supervised steps of warm start"
    return text


def _model(model: Entry) -> str:
    if "dtype" not in model:
        return f"{model['name']}, a flow"
    checkpointing = "on" if model["remat"] else "off"
    return (
        f"{model['name']}, computing in {model['dtype']}, with {model['attention']} attention and "
        f"gradient checkpointing {checkpointing}"
    )


def _parameters(model: Entry) -> str:
    trained, total = model["trained"], model["total"]
    text = f"{trained:,} trainable of {total:,} ({100 * trained / total:.3g}%)"
    if model["parameters"] != total:
        text += f"; a token uses {model['parameters']:,}"
    return text


def _optimizer(optimizer: Entry) -> str:
    parts = [optimizer["name"]]
    if optimizer["learning_rate"] is not None:
        parts += [
            f"learning rate {optimizer['learning_rate']:g}",
            f"{optimizer['schedule']} schedule",
        ]
        if optimizer["warmup_steps"]:
            parts.append(f"{optimizer['warmup_steps']:,} steps of warm-up")
    if optimizer["clip_norm"]:
        parts.append(f"gradient norm clipped at {optimizer['clip_norm']:g}")
    return ", ".join(parts)


def _platform(devices: Entry) -> str:
    platform = devices["platform"].upper()
    return f"{platform}, {devices['count']:,} x {devices['kind']}, JAX {devices['jax']}"


def _parallelism(mesh: Entry) -> str:
    names = {"data": "data parallel (DDP)", "fsdp": "FSDP", "tensor": "tensor parallel"}
    used = [f"{size}-way {names.get(axis, axis)}" for axis, size in mesh.items() if size > 1]
    return " x ".join(used) or "none, on one device"


def _memory(gigabytes: Entry, fits: bool) -> Iterator[tuple[str, str]]:
    text = f"about {gigabytes['peak']:g} GB a device at the peak"
    if "compiler_peak" in gigabytes:
        text += f" ({gigabytes['compiler_peak']:g} GB by the compiler)"
    verdict = "it fits" if fits else "it does NOT fit"
    yield "Memory", f"{text}, of {gigabytes['available']:g} GB: {verdict}"
    yield "", "Training and sampling take turns, so these add up to more:"
    for key, name in _MEMORY_PARTS.items():
        if gigabytes[key]:
            yield "", f"{gigabytes[key]:8.3f} GB  {name}"


def _paths(paths: Entry) -> str:
    return (
        f"{paths['steps']} denoising steps of shape {tuple(paths['shape'])} at noise level "
        f"{paths['noise_level']:g}, {paths['gigabytes_per_batch']:g} GB a batch"
    )


def _programs(plan: Entry) -> Iterator[tuple[str, str]]:
    if "compiled" in plan:
        yield "Programs", "compiled, with this memory on a device"
        for name, memory in plan["compiled"].items():
            yield "", f"{memory['bytes'] / 1e9:8.3f} GB  {name}"
        return
    for platform, names in plan.get("lowered", {}).items():
        yield "Programs", f"traced for {platform} without an error: {', '.join(names)}"


def _data(description: Entry) -> Iterator[tuple[str, str]]:
    rewards = [
        f"{name} ({role})" if role else name for name, role in description["rewards"].items()
    ]
    yield "Rewards", ", ".join(rewards) or "none"
    lengths = description["prompt_tokens"]
    text = f"{lengths['rows']:,} for training"
    if "median" in lengths:
        text += (
            f", of {lengths['min']:,} to {lengths['max']:,} tokens (median {lengths['median']:g})"
        )
    yield "Prompts", text
    sets = [
        f"{name} ({count:,} prompts)" for name, count in description["evaluation_prompts"].items()
    ]
    yield "Evaluation", ", ".join(sets) or "none"


def _time(plan: Entry) -> str:
    assumed, passes = plan["assumptions"], plan["passes_per_step"]
    shares = assumed["efficiency"]
    lines = [
        "Time, as an estimate and not a measurement:",
        f"A step takes {_phase_ranges(plan['step_seconds'], 'seconds')}.",
        f"{assumed['steps']:,} steps take {_phase_ranges(plan['run_hours'], 'hours')}.",
        f"A device decodes about {plan['decode_rows']:,} rows at once. A step has "
        f"{passes['decode']:,} decode passes and {passes['training']:,} training passes.",
        f"It assumes log-normal lengths, with means of {assumed['prompt_tokens']:,} tokens for a "
        f"prompt and {assumed['completion_tokens']:,} for a completion, and a spread of "
        f"{assumed['spread']:g}. Give your own with --lengths.",
        f"It assumes {assumed['teraflop_per_second']:g} TFLOP/s and "
        f"{assumed['memory_gigabytes_per_second']:g} GB/s, as {assumed['rates']}. At the low end, "
        f"matmuls reach {shares['matmuls']:.0%} of that, attention {shares['attention']:.0%}, and "
        f"memory {shares['memory']:.0%}.",
        "It assumes that every row is sampled once and trained on. It leaves out rewards, "
        "environments, evaluation, saving and compiling.",
    ]
    return "\n  ".join(lines)


def _phase_ranges(ranges: Entry, unit: str) -> str:
    total, sample, update = (
        f"{bounds['low']:,g} to {bounds['high']:,g}"
        for bounds in (ranges, ranges["sample"], ranges["update"])
    )
    return f"{total} {unit}: {sample} to sample, and {update} to update"
