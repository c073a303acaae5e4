"""Run by test_fit.py in two processes: checks DDP gradients, and a failure on one rank."""

import copy
from datetime import timedelta

import numpy as np
import pytest
import torch

import ppfkit
from ppfkit.models.inputs.batching import SequenceChunks
from ppfkit.training.trainer import accumulate_gradients

torch.manual_seed(0)
torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=90))
events = ppfkit.Hawkes([0.6, 0.4], [[0.2, 0.4], [0.3, 0.0]]).sample(9, t_end=5, seed=0)
chunks = SequenceChunks(events)
reference = ppfkit.PPF(2, hidden=8, dropout=0)
torch.nn.init.normal_(reference.head.flow.layers[-1].weight, std=0.2)
parallel_model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(reference))
for chunk_indices in np.arange(7), np.array([8]), np.arange(2):
    reference.zero_grad()
    parallel_model.zero_grad()
    batch = chunks.build_batch(chunk_indices, reference.device)
    (torch.cat(reference(batch)).sum() / -10).backward()
    accumulate_gradients(parallel_model, chunks, chunk_indices, 10)
    for actual, expected in zip(parallel_model.parameters(), reference.parameters(), strict=True):
        assert expected.grad.any()
        torch.testing.assert_close(actual.grad, expected.grad, rtol=1e-3, atol=1e-5)
print("equal")


class FailingModel(ppfkit.PPFD):
    """On rank 1, raises `SolverError` during the second epoch's training or validation."""

    def __init__(self, marks, fails_in_training):
        super().__init__(marks, hidden=4)
        self.fails_in_training, self.call_count = fails_in_training, 0

    def forward(self, batch, samples=0):
        is_counted = torch.is_grad_enabled() if self.fails_in_training else samples > 0
        self.call_count += is_counted
        if is_counted and self.call_count == 2 and torch.distributed.get_rank() == 1:
            raise ppfkit.SolverError("planted failure")
        return super().forward(batch, samples)


# An epoch has one training step, and each rank has one validation batch.
events = ppfkit.Poisson(1.0).sample(40, 8, seed=0)
SequenceChunks.group_by_length = lambda chunks, *_: np.array_split(np.arange(len(chunks)), 2)
for fails_in_training in True, False:
    model = FailingModel(0, fails_in_training)
    with pytest.warns(UserWarning, match="diverged in epoch 2|rank 1: planted failure"):
        ppfkit.fit(events, model, epochs=3, batch_size=40, device="cpu", progress=False)
    assert len(model.curve) == 1
print("stopped")
torch.distributed.destroy_process_group()
