"""Checkpoints of heads. Those in `format_1/` were written at commit af10b5e."""

from pathlib import Path

import pytest
import torch

from ppfkit import FlowHead

FORMAT_1 = Path(__file__).with_name("format_1")


@pytest.mark.parametrize("options", [{}, {"link": "log"}])
def test_format_1_checkpoint_gives_same_log_prob_and_optimizer_step(options):
    saved, head = torch.load(FORMAT_1 / "head_training_state.pt"), FlowHead(3, 2, **options)
    optimizer = torch.optim.Adam(head.parameters())
    head.load_state_dict(saved["state"])
    optimizer.load_state_dict(saved["optimizer"])
    log_probs = head(saved["history"]).log_prob(saved["gaps"])
    torch.testing.assert_close(log_probs, saved["scores"])
    log_probs.mean().neg().backward()
    optimizer.step()
    log_probs = head(saved["history"]).log_prob(saved["gaps"])
    torch.testing.assert_close(log_probs, saved["scores_after_a_step"], rtol=1e-4, atol=1e-4)


def test_format_1_pickle_gives_same_log_prob():
    saved = torch.load(FORMAT_1 / "pickled_head.pt", weights_only=False)
    torch.testing.assert_close(
        saved["head"](saved["history"]).log_prob(saved["gaps"]), saved["scores"]
    )


def test_state_dict_loads_across_links_inside_another_module():
    history, gaps = torch.randn(500, 3), torch.empty(500).geometric_(0.3)
    heads = [FlowHead(3, 2, link=link) for link in ("hazard", "log", "smooth", "hazard")]
    for head in heads[:3]:
        head.calibrate(gaps)
    parent = torch.nn.Sequential(FlowHead(3, 2))
    for head in heads:
        parent.load_state_dict(torch.nn.Sequential(head).state_dict())
        assert torch.equal(parent(history).log_prob(gaps), head(history).log_prob(gaps))


def test_other_shapes_are_rejected_and_partial_state_keeps_the_link():
    head = FlowHead(3, 2)
    with pytest.raises(RuntimeError, match="size mismatch"):
        head.load_state_dict(FlowHead(3, 2, hidden=(8, 8, 8)).state_dict())
    head.load_state_dict({"linear.bias": torch.zeros(6)}, strict=False)
    assert head.link is not None
