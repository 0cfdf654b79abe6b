"""The reading of GPU traces, on ops recorded on the CPU and given the kernels that they launch on a GPU."""

import pytest
import torch
from torch import nn

import fp8autocast as fp8
from fp8autocast.kernels.norm import norm_backward_op, norm_op
from fp8autocast.profiler import tracing
from fp8autocast.profiler.breakdown import breakdown
from fp8autocast.profiler.workloads import SwiGLU

M, K, N = 48, 32, 64
SPACE = "fp8::(anonymous namespace)::"
CAST = f"void {SPACE}fp8_tensor_cast<fp8::Stacked<__nv_bfloat16> >(fp8::Source, fp8::Outputs, fp8::TensorCast, int)"
GEMM = "nvjet_sm90_qqtst_128x128_128x6_2x1_v_bz_TNT"


def recorded_ops(model, name, recipe=None, **options):
    model = fp8.convert(model.bfloat16(), **options)

    def step():
        with fp8.fp8_autocast(recipe):
            model(torch.randn(M, K, dtype=torch.bfloat16, requires_grad=True)).sum().backward()

    events = tracing.record(step, torch.device("cpu"), 1)["traceEvents"]
    return sorted((event for event in events if event["name"] == f"fp8autocast::{name}"), key=lambda event: event["ts"])


def read(op, *kernels, apart=100):
    link = {} if op is None else {"External id": op["args"]["External id"]}
    events = [
        {"ph": "X", "cat": "kernel", "name": name, "ts": index * apart, "dur": us, "args": link}
        for index, (name, us) in enumerate(kernels)
    ]
    return breakdown({"traceEvents": events[::-1] + [op] * bool(op)}, 1, True, 2)


def test_a_cast_is_told_from_its_guard():
    _, of_weight, _ = recorded_ops(nn.Linear(K, N), "cast_tensor")
    found = read(of_weight, (CAST, 20), (CAST, 2))
    assert [(one["work"], one["us"], one["calls"], one["bytes"], one["flops"]) for one in found["kernels"]] == [
        ("cast both ways, 64 x 32", 20, 1, 4 * N * K, 0),
        ("guard", 2, 1, 0, 0),
    ]
    assert found["kernels"][0]["gb_s"] == pytest.approx(4 * N * K / 20e-6 / 1e9)
    assert found["kernels"][0]["name"] == "fp8_tensor_cast<Stacked>"
    assert found["categories_ms"] == pytest.approx({"product": 0, "fp8_overhead": 0.022, "other": 0})


def test_each_gemm_of_a_feed_forward_block_has_its_own_shape_and_rate():
    found = [read(op, (GEMM, 40))["kernels"][0] for op in recorded_ops(SwiGLU(K, N), "gemm")]
    shapes = [(M, K, 2 * N), (M, N, K), (M, K, N), (M, 2 * N, K), (K, M, N), (2 * N, M, K)]
    assert sorted((one["work"], one["flops"]) for one in found) == sorted(
        (f"{m} x {k} x {n}", 2 * m * k * n) for m, k, n in shapes
    )
    assert [one["tflop_s"] for one in found] == pytest.approx([one["flops"] / 40e-6 / 1e12 for one in found])


def test_helper_kernels_do_not_shift_the_pairing():
    cast, gemm = (recorded_ops(nn.Linear(K, N), name)[-1] for name in ("cast_tensor", "gemm"))
    sums, reduce = f"void {SPACE}fp8_sum_rows<float>(float const*, long)", "void cublasLt::splitKreduce_kernel<32>()"
    found = read(cast, (CAST, 7), (CAST, 2), (sums, 1))
    assert [one["work"] for one in found["kernels"]] == ["cast both ways, 48 x 64", "guard", ""]
    found = read(gemm, ("Memset (Device)", 0.5), (GEMM, 9), (reduce, 3))
    assert [one["work"] for one in found["kernels"]] == ["64 x 48 x 32", "", ""]
    assert found["categories_ms"]["product"] == pytest.approx(0.0125)


def test_current_scaling_measures_first_and_casts_second():
    op = recorded_ops(nn.Linear(K, N), "cast_tensor", "tensorwise")[0]
    assert [one["bytes"] for one in read(op, (CAST, 9), (CAST, 8))["kernels"]] == [2 * M * K, 4 * M * K]


@pytest.mark.parametrize(("low_memory", "pre_activation"), [(False, 2), (True, 1)])
def test_the_activations_backward_counts_all_that_it_moves(low_memory, pre_activation):
    *_, op = recorded_ops(SwiGLU(K, N), "cast_tensor", low_memory=low_memory)
    read_in, written = pre_activation * M * 2 * N + 2 * M * N, 2 * M * 2 * N + M * N
    assert read(op, (CAST, 90), (CAST, 1))["kernels"][0]["bytes"] == read_in + written


@pytest.mark.parametrize(("dtype", "addend_bytes", "its_gradient"), [(torch.bfloat16, 2, 2), (torch.float32, 4, 0)])
def test_a_float32_norm_counts_its_addend_at_its_own_size(dtype, addend_bytes, its_gradient):
    def step():
        _, stats, total = norm_op(x, x.to(dtype), None, None, 1e-5, False, False)
        norm_backward_op(x, x, total, stats, None, False, False, False, False, dtype)

    x = torch.randn(M, K)
    ops = {event["name"]: event for event in tracing.record(step, torch.device("cpu"), 1)["traceEvents"]}
    for name, kernel, moved in (
        ("norm", "forward", 12 + addend_bytes),
        ("norm_backward", "backward", 16 + its_gradient),
    ):
        (found,) = read(ops[f"fp8autocast::{name}"], (f"void {SPACE}fp8_norm_{kernel}<float>(fp8::Norm)", 5))["kernels"]
        assert found["bytes"] == moved * M * K


def test_a_guard_that_starts_early_is_not_charged_for_waiting():
    op = recorded_ops(nn.Linear(K, N), "cast_tensor", "tensorwise")[0]
    assert [one["us"] for one in read(op, (CAST, 30), (CAST, 12), apart=20)["kernels"]] == [30, 2]


def test_an_unexpected_number_of_launches_gives_no_rate():
    op = recorded_ops(nn.Linear(K, N), "cast_tensor")[0]
    (kernel,) = read(op, (CAST, 10), (CAST, 1), (CAST, 20))["kernels"]
    assert (kernel["us"], kernel["gb_s"]) == (31, None)


@pytest.mark.parametrize(
    ("name", "category"),
    [
        ("sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64", "product"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", "other"),
        ("triton_red_fused__scaled_mm__to_copy_abs_max_3", "fp8_overhead"),
        ("triton_poi_fused_mul_silu_2", "other"),
        ("void transformer_engine::detail::cast_transpose_general_kernel<4ul>(int)", "fp8_overhead"),
        ("void transformer_engine::normalization::rmsnorm_fwd_tuned_kernel<8>(int)", "other"),
        (f"void {SPACE}fp8_norm_backward<__nv_bfloat16, true>(fp8::Norm)", "other"),
        (f"void {SPACE}fp8_grouped_gemm<true>(fp8::Grouped)", "product"),
        (f"void {SPACE}fp8_thin_gemm<false>(fp8::Thin)", "product"),
        (f"void {SPACE}fp8_combine<float>(fp8::Combine)", "other"),
        (f"{SPACE}fp8_update_scales(fp8::Update)", "fp8_overhead"),
    ],
)
def test_kernels_without_an_op_are_sorted_by_name(name, category):
    assert read(None, (name, 1))["kernels"][0]["category"] == category
