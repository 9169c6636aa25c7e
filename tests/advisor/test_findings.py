from pathlib import Path

import numpy as np
import pytest
from helpers import perfadvisor, write_plugin
from hypothesis import given
from hypothesis import strategies as st
from traces import HALF_PRODUCT, Trace, advise, ids

from perfadvisor.advisor.advice import Subject
from perfadvisor.advisor.names import readable
from perfadvisor.advisor.scaling import discounted
from perfadvisor.advisor.spans import Spans
from perfadvisor.protocol import OWN_WAIT

ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"
FAULTS = {
    "input_bound": lambda t: t.host("enumerate(DataLoader)#_SingleProcessDataLoaderIter", 9000),
    "launch_bound": lambda t: t.kernels(count=300, length=5, gap=40),
    "host_stalls": lambda t: t.host("logging", 9000),
    "layout_conversions": lambda t: t.kernels("void cudnn::nchwToNhwcKernel<half>(int)"),
    "unfused_optimizer": lambda t: t.during("Optimizer.step#AdamW.step", lambda: t.kernels("add")),
    "gradient_memsets": lambda t: t.during("Optimizer.zero_grad#SGD", lambda: t.kernels("fill")),
    "copy_bound": lambda t: t.launch("Memcpy HtoD (Pageable -> Device)", 3000, "gpu_memcpy", 3000),
    "exposed_communication": lambda t: t.launch(ALL_REDUCE, 4000, gap=4000),
    "host_sync": lambda t: (t.kernels(gap=10), t.wait(), t.host("python", 1500)),
}


def test_a_healthy_trace_has_no_finding():
    result = advise(Trace().steps().save())
    assert (result.findings, result.warnings, result.diagnosed) == ([], [], True)


@pytest.mark.parametrize("fault", FAULTS)
def test_each_planted_fault_is_found_and_nothing_else(fault):
    result = advise(Trace().steps(FAULTS[fault]).save())
    assert ids(result) == [fault]
    assert result.findings[0].command.startswith("perfadvisor ")


@pytest.mark.parametrize(
    ("kernel", "found"),
    [
        ("sm80_xmma_fprop_implicit_gemm_tf32f32_tf32f32_f32_nhwckrsc_nhwc", True),
        ("Cijk_Alik_Bljk_SB_MT64x16x32_MI16x16x1", True),
        ("volta_sgemm_64x64_nt", True),
        ("Cijk_Ailk_Bljk_HHS_BH_MT128x128x32", False),
        ("Cijk_Alik_Bljk_BBS_BH_Bias_MT256x128x64", False),
        ("nvjet_tst_192x192_64x4_2x1_v_bz_coopB_TNN", False),
        ("ampere_fp16_s16816gemm_fp16_128x128_ldg8_f2f_nn", False),
    ],
)
def test_mixed_precision_is_told_by_the_type_on_any_make_of_gpu(kernel, found):
    result = advise(Trace().steps(backward=lambda t: t.kernels(kernel)).save())
    assert ids(result) == ["no_mixed_precision"] * found


def test_what_is_already_on_or_hidden_is_not_advised():
    def body(trace):
        fused = "void at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor<float>>()"
        trace.during("Optimizer.step#AdamW.step", lambda: trace.kernels(fused))
        trace.kernels(count=900, length=10, gap=2)  # tiny, but queued
        trace.host("enumerate(DataLoader)#_MultiProcessingDataLoaderIter", 6000)

    assert ids(advise(Trace().steps(body).save())) == []
    slow = Trace().steps(FAULTS["layout_conversions"]).save()
    assert ids(advise(slow, subject=Subject(ruled_out={"nhwc"}))) == []


def test_the_saving_is_the_planted_time():
    [finding] = advise(Trace().steps(FAULTS["exposed_communication"]).save()).findings
    assert finding.saving_ms == pytest.approx(4, rel=0.05)
    assert finding.max_speedup == pytest.approx(1.4, rel=0.02)


def test_a_rank_that_waits_for_a_slow_one_is_not_blamed():
    Path("ranks").mkdir()
    Path("ranks/settings.json").write_text('{"lr": 0.1}')
    for rank in range(3):
        waits = (
            FAULTS["input_bound"] if rank == 2 else lambda t: t.launch(ALL_REDUCE, 9000, gap=9000)
        )
        Trace().steps(waits).save(
            f"ranks/{9 - rank}.json", distributedInfo={"rank": rank, "world_size": 3}
        )
    Path("ranks/again.json").write_bytes(Path("ranks/9.json").read_bytes())
    result = advise("ranks")
    assert (result.straggler, sorted(ids(result))) == (2, ["input_bound", "straggler"])
    assert "settings.json is not a trace" in result.warnings[0] and "several" in result.warnings[1]


def test_compiling_is_start_up_in_the_first_step_and_a_finding_later():
    def compile_once(trace):
        trace.host("_compile.compile_inner (dynamo_timed)", 90_000)

    early = advise(Trace().steps(compile_once, count=1).steps().save())
    assert (ids(early), early.step_ms) == ([], pytest.approx(10, rel=0.05))
    assert "start-up" in early.warnings[0]
    assert ids(advise(Trace().steps().steps(compile_once, count=1).save())) == ["recompiles"]


def test_a_blocking_read_back_is_a_synchronisation():
    def body(trace):
        trace.kernels(gap=10)
        trace.launch("Memcpy DtoH (Device -> Pageable)", 2, "gpu_memcpy")
        trace.host("cudaMemcpyAsync", trace.gpu_free - trace.now + 1500, "cuda_runtime")

    assert ids(advise(Trace().steps(body).save())) == ["host_sync"]


def test_a_gpu_run_that_was_recorded_without_its_kernels_gets_no_all_clear():
    result = advise(Trace().steps(backward=lambda t: t.host("aten::cudnn_convolution", 900)).save())
    assert not result.diagnosed and "ProfilerActivity.CUDA" in result.warnings[0]


def test_inference_is_named_and_gets_no_ladder():
    trace = Trace()
    for number in range(4):
        trace.during(f"ProfilerStep#{number}", lambda: trace.kernels("volta_sgemm"))
    result = advise(trace.save())
    assert "inference" in result.warnings[0] and result.findings[0].command is None


def test_a_third_party_rule_is_ranked_with_ours_and_a_broken_one_is_survived():
    body = """
        from perfadvisor import Finding

        @hookimpl
        def perfadvisor_advise(profile):
            return Finding("mine", "[/bold]", "seen", profile.ms("kernel", "<b>"), ["mine"])
    """
    broken = write_plugin("broken", "@hookimpl\ndef perfadvisor_advise(): 1 / 0")
    trace = Trace().steps(lambda t: (FAULTS["copy_bound"](t), t.kernels("[red]<b>half[/x]")))
    plugins = ["--plugin", write_plugin("mine", body), "--plugin", broken]
    done = perfadvisor("advise", trace.save(), *plugins)
    assert "1. [/bold]" in done.stdout and "2. Pageable" in done.stdout
    assert "[red]<b>half[/x]" in done.stdout and "ladder --opt mine" in done.stdout
    assert "broken.py failed: ZeroDivisionError" in done.stderr


def test_kernel_names_are_shortened_to_what_they_do():
    generic = "void at::native::vectorized_elementwise_kernel<4, at::native::BinaryFunctor<float, "
    assert readable(generic + "at::native::MulFunctor<float> > >(int)") == "elementwise MulFunctor"
    assert readable("void cudnn::detail::dgrad_engine<float, 512>(int, int)") == "dgrad_engine"
    assert readable("aten::conv2d") == "aten::conv2d"


def test_kernels_that_differ_stay_apart_and_mangled_names_are_read():
    kernels = [f"void cutlass::device_kernel<mine::{kind}::Gemm>(int)" for kind in ("fp8", "half")]
    result = advise(Trace().steps(lambda t: [t.kernels(name) for name in kernels]).save())
    assert {"fp8::Gemm", "half::Gemm"} <= {top.name for top in result.ranks[0].top_kernels}
    assert readable("_ZN2at6native12_GLOBAL__N_114softmax_kernelIfLi128EEEvPT_") == "softmax_kernel"
    assert readable("_ZN7cutlass6KernelINS_4conv12ImplicitGemmIfEEEEvv") == "ImplicitGemm"


@pytest.mark.parametrize(
    "kernel", ["void a::ep::internode::combine<8>(int)", "void vllm::cross_device_reduce_1stage()"]
)
def test_communication_need_not_be_nccls(kernel):
    trace = Trace().steps(lambda t: t.launch(kernel, 4000, gap=4000))
    assert ids(advise(trace.save())) == ["exposed_communication"]


def test_steps_are_taken_from_the_optimizers_where_none_are_marked():
    trace = Trace()
    for _ in range(5):
        trace.during("backward", trace.kernels)
        for name in ("Dense", "Sparse"):
            trace.host(f"Optimizer.step#{name}.step", 200)
    result = advise(trace.save())
    assert (result.steps, result.step_ms) == (5, pytest.approx(10, rel=0.01))
    assert "ms per step" in perfadvisor("advise", "trace.json").stdout
    trace.events = [each for each in trace.events if "Optimizer" not in each["name"]]
    assert "ms in total" in perfadvisor("advise", trace.save()).stdout


def test_a_mostly_idle_gpu_is_explained_or_called_unexplained():
    trace = Trace().steps(backward=lambda t: t.kernels(count=200, length=5, gap=100))
    for event in trace.events:
        event["ts"] += 400 * (event["cat"] == "kernel")
    [shared] = advise(trace.save()).findings
    assert shared.id == "gpu_idle" and "other processes" in shared.evidence
    trace.events = [each for each in trace.events if each["cat"] != "cuda_runtime"]
    assert "unexplained" in advise(trace.save()).findings[0].evidence


def test_tensorboards_folders_are_searched():
    Path("logs/run/plugins/profile").mkdir(parents=True)
    Path("logs/hparams.json").write_text("{}")
    Trace().steps().save("logs/run/plugins/profile/host.1.pt.trace.json")
    assert advise("logs").steps == 4


def test_the_profilers_cost_comes_off_what_was_recorded_most_often():
    scaled = discounted(np.array([10.0, 6.0]), np.array([0, 2000]), total=12)
    assert scaled.tolist() == pytest.approx([10, 2])


INTERVALS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 8)), max_size=8)


@given(INTERVALS, INTERVALS)
def test_spans_behave_as_sets(first, second):
    a, b = ({t for start, n in each for t in range(start, start + n)} for each in (first, second))
    x, y = (
        Spans.covering(*(np.array([s + k * n for s, n in each], float) for k in (0, 1)))
        for each in (first, second)
    )
    for ours, expected in ((x | y, a | b), (x & y, a & b), (x - y, a - b)):
        assert set(np.flatnonzero(ours.contains(np.arange(40.0)))) == expected
        assert ours.length == len(expected)


def test_work_that_was_queued_before_the_trace_began_belongs_to_no_step():
    trace = Trace()
    trace.add("kernel", HALF_PRODUCT, trace.now, 30_000, correlation=10**6)
    trace.gpu_free = trace.now + 30_000
    step_ms = advise(trace.steps(backward=lambda t: t.kernels(gap=10)).save()).ranks[0].step_ms
    assert step_ms.high == pytest.approx(10, abs=0.1)


@pytest.mark.parametrize("marks", ["ProfilerStep#", "unmarked"])
def test_allocating_as_much_in_every_step_is_a_finding_and_no_start_up(marks):
    def step(trace):
        for call in ("hipMalloc", "hipFree") * 20:
            trace.host(call, 2000, "cuda_runtime")

    def backward(trace):
        trace.kernels()
        trace.host("Optimizer.step#SGD.step", 10)

    trace = Trace().steps(step, backward, count=5)
    for event in trace.events:
        event["name"] = event["name"].replace("ProfilerStep#", marks)
    assert ids(advise(trace.save()))[0] == "device_allocations"


@pytest.mark.parametrize("name", [OWN_WAIT, "the script's range"])
def test_our_own_wait_for_the_gpu_is_no_finding(name):
    def body(trace):
        trace.kernels(gap=10)
        trace.during(name, trace.wait)
        trace.host("python", 1500)

    assert ("host_sync" in ids(advise(Trace().steps(body).save()))) is (name != OWN_WAIT)
