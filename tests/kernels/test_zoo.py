"""Verdicts and clues on the zoo. WHOLE_ZOO=1 adds the bugs that repeat a kind, in two minutes."""

import os
from functools import partial

import pytest
import torch
from kernel_zoo import KERNELS

import tensormatch as tm

ONE_OF_A_KIND = {
    *("one_pass_variance", "narrow_partial_sums", "peak_starts_at_zero", "passes_through"),
    *("exclusive", "circular", "resets_each_chunk", "skips_last_rows", "ignores_upstream_strides"),
    *("index_ignores_strides", "reads_past_the_end", "writes_past_the_end", "clears"),
    *("short_grid", "widens", "rounds_up_early", "repeats_tied_indices", "detached_total"),
}
BUGS = [
    (kernel, bug)
    for kernel in KERNELS
    for bug in kernel.bugs
    if bug in ONE_OF_A_KIND or os.environ.get("WHOLE_ZOO")
]


def check(kernel, bug, seed=0):
    run = partial(kernel.run, bug=bug)
    return tm.check_kernel(run, *kernel[1:4], seed=seed, **kernel.options)


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.run.__name__)
def test_a_right_kernel_passes(kernel):
    assert check(kernel, None, seed=1).runs <= 60


@pytest.mark.parametrize(
    ("kernel", "bug"), BUGS, ids=[f"{kernel.run.__name__}-{bug}" for kernel, bug in BUGS]
)
def test_a_bug_is_caught_and_led_to(kernel, bug):
    with pytest.raises(tm.MismatchError) as caught:
        check(kernel, bug)
    report = caught.value.report
    assert report.runs <= 200 and caught.value.__cause__ is None
    if lead := kernel.bugs[bug]:
        found = [(c.kind, f"{c.kind} {c.input}", f"{c.kind} {c.axis}") for c in report.clues[:2]]
        assert any(lead in spellings for spellings in found), report


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_flash_attention_recomputes_its_backward_pass_and_passes(dtype):
    def reference(q, k, v):
        return (q @ k.mT / 32**0.5).softmax(-1) @ v

    inputs = dict.fromkeys("qkv", "1 2 S 32")
    fused = torch.nn.functional.scaled_dot_product_attention
    assert tm.check_kernel(fused, reference, inputs, {"S": [70]}, dtype=dtype, grad=True, seed=1)
