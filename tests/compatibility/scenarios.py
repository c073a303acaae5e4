"""The user code behind the fixtures. It uses only the documented API, so every release runs it.

The fixtures name the classes of this module, and their checkpoints hash its data. Do not change
either.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl
import torch

import ppfkit


def make_numeric_events():
    indices = np.arange(40 * 6).reshape(40, 6)
    times = (0.25 + indices * indices % 13 / 4).cumsum(1)
    marks = np.where(indices % 5 < 2, "a", "b")
    return ppfkit.read_events(list(times), marks=list(marks), start=0, end=24)


def make_office_hours_events():
    """Customers who buy on weekday mornings, and most of whom stop. Times are whole hours."""
    hours = np.arange(24 * 70)
    open_hours = hours[(hours % 24 >= 9) & (hours % 24 < 13) & (hours // 24 % 7 < 5)]
    ids, times = [], []
    for customer in range(150):
        steps = 1 + (customer + 3 * np.arange(2 + customer % 5)) ** 2 % 7
        indices = customer * 37 % 150 + steps.cumsum()
        times += list(open_hours[indices])
        ids += [customer] * len(indices)
    dates = np.datetime64("2024-01-01", "ms") + np.array(times).astype("timedelta64[h]")
    return ppfkit.read_events(pl.DataFrame({"id": ids, "time": dates}))


class LayerNormModel(ppfkit.PPFD):
    def __init__(self, marks, hidden=4, encoder="lstm"):
        super().__init__(marks, hidden, encoder)
        self.head = ppfkit.FlowHead(hidden, hidden=(4,))
        self.norm = torch.nn.LayerNorm(hidden)

    def state_at(self, outputs, times):
        return super().state_at(self.norm(outputs), times)


def build_subclass_model(marks):
    return LayerNormModel(marks, encoder=ppfkit.models.encoders.Transformer(4, 4, layers=1))


def build_model_with_replaced_modules(marks):
    model = ppfkit.PPFD(marks, encoder=ppfkit.models.encoders.GRU(4, 4))
    model.head = ppfkit.FlowHead(4, 2, flow=ppfkit.CNF(hidden=(4,), activation="softplus"))
    return model


def build_vae(marks):
    """Its large matrices are periodic and frozen, so that its pickle compresses."""
    model = ppfkit.APPVAE(marks, hidden=4, latent=2)
    for parameter in model.parameters():
        if parameter.numel() > 10_000:
            pattern = (torch.arange(parameter.numel()) % 17 - 8) / 128
            parameter.requires_grad_(False).copy_(pattern.view_as(parameter))
    return model


class ModelScenario(NamedTuple):
    build_model: Callable
    make_events: Callable = make_numeric_events
    is_small: bool = True  # whether to keep its saved directory and its checkpoint too

    def fit(self, **options):
        events = self.make_events()
        torch.manual_seed(0)
        model = self.build_model(events.mark_names)
        return ppfkit.fit(events, model, device="cpu", progress=False, **options)


def get_model_scenarios(version):
    scenarios = {
        "baseline": ModelScenario(lambda marks: ppfkit.APPLSTM(marks, hidden=4)),
        "vae": ModelScenario(build_vae, is_small=False),
    }
    if version == 1:
        mixture = ModelScenario(lambda marks: ppfkit.PPF(marks, 4, components=2, flow=False))
        return scenarios | {"mixture": mixture}
    return scenarios | {
        "clock_and_cure": ModelScenario(
            lambda marks: ppfkit.PPF(marks, 4, components=2, encoder="gru"),
            make_office_hours_events,
        ),
        "subclass": ModelScenario(build_subclass_model),
        "replaced_modules": ModelScenario(build_model_with_replaced_modules),
    }


def compute_model_results(model, events):
    report = ppfkit.evaluate(model, events, samples=200, forecasts=False, progress=False)
    keys = "ll", "n_scored", "n_trained_on", "never", "period", "window_end"
    results = {key: report[key] for key in keys if key in report}
    return results | {"validation": model.curve[-1]["validation"]}


def build_head():
    return ppfkit.FlowHead(3, 2, never=True, period=24.0, marks=2, hidden=(4,))


def make_calibrated_head():
    """A head with a grid, a fitted clock, a cure fraction and a context for each mark."""
    torch.manual_seed(0)
    days = torch.arange(60).repeat_interleave(10).view(20, 30)
    times = (24.0 * days + torch.randint(36, 52, days.shape) / 4).double().sort().values
    head = build_head()
    head.calibrate(
        times.diff(), at=times[:, :-1], waits=torch.full((20,), 900.0), waits_at=times[:, -1]
    )
    with torch.no_grad():
        for parameter in head.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return head


def compute_head_results(head):
    history = torch.linspace(-1, 1, 12).view(4, 3)
    distribution = head(history, at=torch.tensor([9.0, 12, 20, 33]), mark=torch.arange(4) % 2)
    gaps = torch.tensor([0.25, 1, 14, 24])
    results = distribution.log_prob(gaps), distribution.cdf(gaps), distribution.p_never
    return torch.cat(results).tolist()


def build_easytpp_model():
    from easy_tpp.config_factory import ModelConfig

    from ppfkit.hosts.easytpp import PPF

    torch.manual_seed(0)
    specs = {"components": 2, "flow": False}
    return PPF(
        ModelConfig(
            hidden_size=4,
            num_event_types=2,
            num_event_types_pad=3,
            event_pad_index=2,
            model_specs=specs,
        )
    )


def compute_easytpp_loss(model):
    gaps = (1 + torch.arange(12.0).view(2, 6) % 5) / 4
    marks, mask = torch.arange(12).view(2, 6) % 2, torch.ones(2, 6, dtype=torch.bool)
    return model.eval().loglike_loss((gaps.cumsum(1), gaps, marks, mask, None))[0].item()


def make_flow_inputs():
    return torch.linspace(-2, 2, 5), torch.linspace(-1, 1, 10).view(5, 2)


def make_data_objects():
    rates = [ppfkit.Bumps([3.0], [2.0], 1.5), ppfkit.Piecewise([0, 2, 9], [0.5, 1.0]), 0.3]
    hawkes = ppfkit.Hawkes(rates, 0.2 * np.eye(3), 2.0)
    return {
        "datetime_events": make_office_hours_events()[:12],
        "split_in_time": ppfkit.read_events([np.arange(50.0) ** 1.5]).split()[2],
        "simulated_events": hawkes.sample(3, t_end=8, seed=0),
        "mixed_dataset": ppfkit.paper_dataset("ip+se", 2),
        "switching_dataset": ppfkit.paper_dataset("switching", 2),
        "hawkes": hawkes,
        "poisson": ppfkit.Poisson(ppfkit.RateFunction(np.cosh, bound=4000)),
    }


def describe_data_object(value):
    if isinstance(value, ppfkit.Hawkes):
        events = value.sample(2, t_end=3, seed=1)
        return {"events": len(events.times), "ll": value.log_likelihood(events)}
    events = value[:]  # A new object has no cached properties.
    results = {"scored": len(events.scored), "total": float(np.nansum(events.gaps))}
    if hasattr(events, "window_end"):
        results["window_end"] = events.window_end
    if events.oracle is not None:
        results["ll"] = float(events.oracle.sequence_log_likelihoods(events).sum())
    return results
