import math

import numpy as np
import pytest
import torch

from ppfkit import CNF


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden": (0,)}, "widths must be from 1 to 1024"),
        ({"hidden": (10**9,)}, "widths must be from 1 to 1024"),
        ({"hidden": 64}, "sequence of widths"),
        ({"context": -1}, "context must be"),
        ({"activation": "relu"}, "activation must be one of"),
        ({"method": "fast"}, "method must be one of"),
        ({"backend": "cuda"}, "backend must be one of"),
        ({"rtol": math.nan}, "rtol and atol"),
        ({"rtol": 0, "atol": 0}, "rtol and atol"),
        ({"max_steps": -3}, "max_steps"),
    ],
)
def test_invalid_settings_raise(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        CNF(**settings)


@pytest.mark.parametrize(
    ("context_width", "x", "context", "message"),
    [
        (0, np.zeros(3), None, "must be a torch.Tensor"),
        (0, torch.arange(3), None, "float32 or float64 input, not torch.int64"),
        (0, torch.zeros(3).half(), None, "not torch.float16"),
        (0, torch.zeros(3).double(), None, "float64.*weights are torch.float32"),
        (0, torch.zeros(3, device="meta"), None, "device meta.*on cpu"),
        (0, torch.zeros(3), torch.zeros(3, 2), "built without one"),
        (2, torch.zeros(3), None, r"needs a context.*got None"),
        (2, torch.zeros(3), torch.zeros(3, 5), r"\[\.\.\., 2\].*\(3, 5\)"),
        (2, torch.zeros(3), torch.zeros(4, 2), "does not broadcast"),
        (2, torch.zeros(3), torch.zeros(3, 2).double(), "context is torch.float64"),
    ],
)
def test_invalid_tensors_raise(context_width, x, context, message):
    with pytest.raises((ValueError, TypeError), match=message):
        CNF(context=context_width)(x, context)


def test_a_replaced_layer_of_the_wrong_shape_raises():
    flow = CNF()
    flow.layers[1] = torch.nn.Linear(3, 64)
    with pytest.raises(ValueError, match="must have shapes"):
        flow(torch.zeros(3))


@pytest.mark.parametrize(
    ("context", "index", "message"),
    [
        (torch.zeros(4, 2), torch.tensor([0, 4, 1]), "outside the context's rows, 0 to 3"),
        (torch.zeros(4, 2), torch.tensor([0, -1, 1]), "outside the context's rows"),
        (torch.zeros(4, 2), torch.zeros(3), "tensor of integers, not torch.float32"),
        (torch.zeros(4, 2), [0, 1, 2], "tensor of integers, not list"),
        (torch.zeros(4, 2), torch.zeros(5).long(), "does not broadcast with an index"),
        (torch.zeros(3, 4, 2), torch.zeros(3).long(), r"context of shape \[rows, 2\]"),
        (torch.zeros(0, 2), torch.zeros(3).long(), "cannot take a context"),
        (None, torch.zeros(3).long(), "needs a context"),
    ],
)
def test_invalid_index_raises(context, index, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        CNF(context=2)(torch.zeros(3), context, index=index)
