"""What NVIDIA's compiler makes of a decode step. No GPU is needed, and nothing is run."""

import pytest

from grpox.build.plan import lower_plan
from grpox.planning import gpu_compiler, memory
from tests import requirements
from tests.pods import hlo
from tests.pods.test_gpu_compiler import planned

pytestmark = [pytest.mark.slow, pytest.mark.cuda_compiler]
LAYERS = 4


@pytest.fixture(scope="module")
def decode(tmp_path_factory):
    """Compiles the decode step of RLRR's model. Gives the plan, the program, and a step's work."""
    requirements.cuda_compiler()
    compiled = {}

    def compile_for(devices, layers=LAYERS, **settings):
        key = devices, layers, *settings.items()
        if key not in compiled:
            plan = planned(
                "rlrr_1_5b.py", devices, tmp_path_factory.mktemp("m"), layers, **settings
            )
            program = gpu_compiler.compile_program(lower_plan(plan, pytest.fail)["decode"])
            each_token = [i for i in hlo.instructions(program.as_text()) if i.in_open_loop]
            compiled[key] = plan, program, each_token
        return compiled[key]

    return compile_for


def test_a_decoded_token_takes_at_most_18_kernels_a_layer(decode):
    """At the model's full depth of 28, with the kernels outside the layers shared out."""
    shallow, deep = (decode("h100:1", n, **{"mesh.tensor": 1})[2] for n in (2, LAYERS))
    each_layer = (hlo.kernel_count(deep) - hlo.kernel_count(shallow)) / (LAYERS - 2)
    outside = hlo.kernel_count(deep) - LAYERS * each_layer
    assert sum("__cudnn$fmha" in instruction.rest for instruction in deep) == LAYERS
    assert 7 <= each_layer + outside / 28 <= 18


@pytest.mark.parametrize("attention", ["cudnn", "xla"])
def test_decoding_does_not_copy_the_cache(decode, attention):
    settings = {"mesh.tensor": 1} | ({"model.attention": "xla"} if attention == "xla" else {})
    plan, program, each_token = decode("h100:1", 2, **settings)
    cache = memory.estimate(plan.learner.policy, plan.abstract_state, plan.workload).cache
    one_layers_keys = cache / (2 * 2)
    written = [i for i in each_token if i.opcode in hlo.KERNELS and i.bytes >= one_layers_keys]
    assert len(written) == 2 * 2 and all("scatter" in kernel.rest for kernel in written)
    use = gpu_compiler.program_memory(program)
    assert use["temporary_bytes"] + use["output_bytes"] < 0.5 * one_layers_keys


def test_decoding_moves_two_activations_a_layer_and_little_else(decode):
    plan, _, each_token = decode("h100:2")
    one_activation = plan.workload.engine_sizes(plan.learner.policy).slots * plan.arch.hidden * 4
    moved = hlo.moved_bytes(each_token) / one_activation
    besides = moved - 2 * LAYERS  # One follows attention, and one the MLP.
    assert 0 <= besides <= 0.05 * 2 * 28  # A twentieth, at the model's full depth.
