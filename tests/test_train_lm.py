"""The language model example learns, in step with plain PyTorch, and refuses what it cannot use."""

import pytest
import torch

from examples import train_lm

SMALL = ["--device", "cpu", "--context", "48", "--topk", "8", "--batch", "2", "--width", "32", "--heads", "2"]


def test_it_learns_in_step_with_pytorch(tmp_path, capsys):
    text = tmp_path / "naïve text.txt"
    text.write_bytes("the quick brown fox jumps over the lazy dog — ".encode() * 20 + b"\xff\x00")
    train_lm.main([str(text), "--compare", "--steps", "40", *SMALL])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[4:]]
    ours, plain = ([float(row[column]) for row in rows] for column in (1, 3))
    assert ours[-1] < ours[0] / 4
    assert ours[:3] == pytest.approx(plain[:3], abs=2e-4)
    assert ours == pytest.approx(plain, abs=0.02)  # a near tie that goes the other way sets them apart


def test_both_attentions_agree_across_chunks_and_sequences():
    torch.manual_seed(0)
    q, kv = torch.randn(2, 1100, 2, 144), torch.randn(2, 1100, 144)
    difference = train_lm.foveal_attention(q, kv, 40) - train_lm.plain_attention(q, kv, 40)
    rows_apart = (difference.abs().amax((2, 3)) > 1e-5).sum()
    assert rows_apart <= 2  # near ties


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "cannot read"),
        (b"", [], "has 0 bytes"),
        (b"x" * 48, [], "needs at least 49"),
        (b"x" * 49, ["--dim", "100"], "--dim must be a multiple of 16"),
        (b"x" * 49, ["--steps", "0"], "--steps must be at least 1"),
    ],
)
def test_bad_input_names_the_cause(content, options, message, tmp_path, capsys):
    text = tmp_path / "text"
    if content is not None:
        text.write_bytes(content)
    with pytest.raises(SystemExit):
        train_lm.main([str(text), *SMALL, *options])
    assert message in capsys.readouterr().err
