"""Where numbers are hard, a GPU kernel's error stays within a few times the plain definition's."""

import pytest
from hard_numbers import (
    HARD_LOGITS,
    Comparison,
    assert_as_accurate,
    attention,
    hard_gates,
    sequence,
)

from axonal import nn
from axonal.nn.execution import kernel_selftest
from axonal.nn.kernels.gpu import cards

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def untried_on_a_recent_card(gpu, monkeypatch):
    if not cards.are_ampere_or_later():
        pytest.skip("these kernels need an NVIDIA card of compute capability 8 or more")
    monkeypatch.setattr(kernel_selftest, "passes", lambda *_: True)


def check(comparison, kernel, hardships):
    assert kernel in comparison.kernels
    for hardship in hardships:
        samples = comparison.samples(hardship)
        results = comparison.fast(samples), comparison.plain(samples), comparison.exact(samples)
        assert_as_accurate(*results, hardship.__name__)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.SimpleRNN])
def test_the_fused_recurrence_is_about_as_accurate(kind, gpu):
    output = sequence("x", 8, 5, masked=True) >> kind(20, return_sequences=True, name="cell")
    comparison = Comparison(output, 4, platform=gpu)
    check(comparison, "fused_recurrence", hard_gates(len(kind.gate_biases)))


def test_the_fused_attention_is_about_as_accurate(gpu):
    comparison = Comparison(attention(40, causal=True), 2, platform=gpu, policy="mixed_bfloat16")
    check(comparison, "cudnn_attention", HARD_LOGITS)
