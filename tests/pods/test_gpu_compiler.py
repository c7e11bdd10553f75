"""What NVIDIA's compiler makes of the step's programs. No GPU is needed, and nothing is run."""

import json
import math

import jax
import pytest

from grpox.build.describe import describe_time
from grpox.build.plan import compile_plan, lower_plan
from grpox.cli.main import main
from grpox.planning import gpu_compiler, memory
from tests import requirements
from tests.pods import hlo
from tests.pods.plans import LORA_ON_8B, NEWER_FAMILIES, PAPER_STEP, QWEN3_4B, QWEN3_8B, plan_for
from tests.pods.test_absent_hardware import PAPERS

pytestmark = [pytest.mark.slow, pytest.mark.cuda_compiler]


@pytest.fixture(autouse=True, scope="module")
def compiler():
    requirements.cuda_compiler()


def planned(paper, devices, folder, layers=None, **settings):
    shape = PAPERS[paper][0] | ({"num_hidden_layers": layers} if layers else {})
    config = str(requirements.ROOT / "configs" / "papers" / paper)
    return plan_for(shape, devices, folder, settings, config, with_compiler=True)


def read(compiled):
    return hlo.instructions(compiled.as_text())


def compiled_step(plan):
    """The compiled programs, our estimate of memory, and the compiler's for each program."""
    policy, state = plan.learner.policy, plan.abstract_state
    _, programs = compile_plan(plan, pytest.fail)
    use = {name: gpu_compiler.program_memory(program) for name, program in programs.items()}
    return programs, memory.estimate(policy, state, plan.workload), use


def assert_estimate_is_near(plan, estimate, use):
    """Each phase on its own too, since the cache makes the peak that of sampling."""
    policy, state = plan.learner.policy, plan.abstract_state
    for ours, names in (
        (estimate.peak, use),
        (estimate.in_training, ("accumulate", "apply")),
        (estimate.in_sampling, ("sampling_weights", "prefill", "decode")),
    ):
        compilers = gpu_compiler.step_peak({name: use[name] for name in names}, policy, state)
        print(f"Estimated {ours / 1e9:.1f} GB, compiled {compilers / 1e9:.1f} GB")
        assert 0.95 <= ours / compilers <= 1.3
        assert compilers <= plan.hardware.bytes


def compiled_cache(programs):
    """The bytes that the compiled decode step updates in place, which are its cache."""
    return programs["decode"].memory_analysis().alias_size_in_bytes


def test_lora_on_8b_has_40_gb_of_cache_on_one_h100(tmp_path):
    plan = plan_for(QWEN3_8B, "h100:1", tmp_path, LORA_ON_8B, with_compiler=True)
    programs, estimate, use = compiled_step(plan)
    assert_estimate_is_near(plan, estimate, use)
    assert compiled_cache(programs) >= 40e9
    assert describe_time(plan, {})["decode_rows"] >= 128

    # No kernel of a decode step writes an array of a projection's shape, or a few rows more.
    written = [i for i in read(programs["decode"]) if i.in_open_loop and i.opcode in hlo.KERNELS]
    shapes = {shape for kernel in written for shape in kernel.shapes}
    assert not [s for s in shapes if len(s) > 1 and min(s[-2:]) >= plan.arch.hidden]


def test_4b_trains_all_its_weights_on_one_h100_with_15_gb_of_cache(tmp_path):
    plan = plan_for(QWEN3_4B, "h100:1", tmp_path, PAPER_STEP, with_compiler=True)
    programs, estimate, use = compiled_step(plan)
    assert_estimate_is_near(plan, estimate, use)
    assert estimate.state == pytest.approx(12 * 4.02e9, rel=0.01)  # With AdamW's two moments.
    assert compiled_cache(programs) >= 15e9


def test_a_base_that_is_read_in_place_is_held_once(tmp_path):
    shape = QWEN3_8B | {"num_hidden_layers": 4}
    settings = LORA_ON_8B | {"sampler.cache_gigabytes": 67.5}
    plan = plan_for(shape, "h100:1", tmp_path, settings, with_compiler=True)
    assert plan.learner.policy.samples_in_place
    _, estimate, use = compiled_step(plan)
    assert_estimate_is_near(plan, estimate, use)
    assert use["sampling_weights"]["output_bytes"] < 0.01 * estimate.state


@pytest.fixture(scope="module")
def rlrr(tmp_path_factory):
    """RLRR's config with 6 layers, on two nodes of H100s that share each matmul in pairs."""
    plan = planned("rlrr_1_5b.py", "h100:16", tmp_path_factory.mktemp("model"), layers=6)
    return plan, *compiled_step(plan)


def test_the_estimate_holds_on_a_mesh(rlrr):
    plan, _, estimate, use = rlrr
    assert_estimate_is_near(plan, estimate, use)


def test_the_train_step_runs_cudnn_in_every_layer(rlrr):
    plan, programs, *_ = rlrr
    backward = [
        i for i in read(programs["accumulate"]) if '"__cudnn$fmhaSoftmaxBackward"' in i.rest
    ]
    # In each layer, a loop runs it for as many segments as the pass has.
    assert [(call.times, call.in_open_loop) for call in backward] == [(plan.arch.layers, True)]


@pytest.mark.parametrize(
    ("name", "layers"), [("Qwen3.5-4B", 4), ("Gemma-3-4B", 6), ("Qwen3-30B-A3B", 2)]
)
def test_one_period_of_a_newer_family_compiles_for_eight_h100s(name, layers, tmp_path):
    """docs/models.md has the figures at full depth, which take minutes each to compile."""
    shape, _, settings = NEWER_FAMILIES[name]
    shallow = {"num_hidden_layers": layers}
    shape = shape | (
        {"text_config": shape["text_config"] | shallow} if "text_config" in shape else shallow
    )
    plan = plan_for(shape, "h100:8", tmp_path, settings, with_compiler=True)
    lowered = lower_plan(plan, pytest.fail)
    programs = {key: gpu_compiler.compile_program(lowered[key]) for key in ("decode", "accumulate")}
    use = {key: gpu_compiler.program_memory(program) for key, program in programs.items()}
    assert (
        gpu_compiler.step_peak(use, plan.learner.policy, plan.abstract_state) <= plan.hardware.bytes
    )
    if plan.arch.routing:  # A device has 16 experts, which are frozen and so get no gradient.
        text = programs["accumulate"].as_text()
        assert "bf16[16,2048,768]" in text and "f32[16,2048,768]" not in text


def test_fsdp_across_nodes_moves_each_weight_a_few_times_a_pass(tmp_path):
    plan = planned("rlrr_1_5b.py", "h100:16", tmp_path, layers=6, **{"mesh.tensor": 1})
    moves = hlo.collectives(
        read(gpu_compiler.compile_program(lower_plan(plan, pytest.fail)["accumulate"]))
    )
    in_layers = [move for move in moves if move.times == plan.arch.layers]
    weights = sum(math.prod(s) for name, s in plan.arch.shapes.items() if name.endswith("kernel"))
    # At least gathered once in bfloat16; at most gathered twice and reduced once in float32.
    assert 2 * weights <= hlo.moved_bytes(in_layers) <= 3 * 4 * weights
    # The same bound holds for the head, however many chunks of logits there are.
    table = plan.arch.vocab * plan.arch.hidden
    assert hlo.moved_bytes(moves) - hlo.moved_bytes(in_layers) <= 3 * 4 * table


@pytest.mark.parametrize("kind", [kind for kind in gpu_compiler.CARDS if kind != "h100"])
def test_check_shows_the_compilers_memory_for_each_other_kind_of_gpu(kind, capsys):
    flags = ["--config.data.max_prompt_tokens=8", "--config.model.layers=1"]
    assert main(["check", "--devices", f"{kind}:1", "--compile", "--json", *flags]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["model"]["attention"] == "cudnn" and plan["fits"]
    assert list(plan["compiled"]) == [
        "sampling_weights",
        "prefill",
        "decode",
        "accumulate",
        "apply",
    ]
    # The update holds the weights, Adam's two moments and the gradient, all in float32.
    assert plan["compiled"]["apply"]["bytes"] >= 16 * plan["model"]["parameters"]
    assert plan["gigabytes_per_device"]["compiler_peak"] >= plan["gigabytes_per_device"]["state"]


def test_xlas_attention_stands_in_where_cudnn_will_not_compile(monkeypatch, capsys):
    compile_plainly = gpu_compiler._compile

    def without_cudnn(program):
        if "__cudnn" in program.as_text():
            raise jax.errors.JaxRuntimeError("NOT_FOUND: cuDNN reports no supported engine")
        return compile_plainly(program)

    monkeypatch.setattr(gpu_compiler, "_compile", without_cudnn)
    flags = ["--config.data.max_prompt_tokens=8", "--config.model.layers=1"]
    assert main(["check", "--devices", "h100:1", "--compile", *flags]) == 0
    out, err = capsys.readouterr()
    assert "xla attention" in out and "by the compiler" in out and "no supported engine" in err
