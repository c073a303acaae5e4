"""History summaries cover the whole sequence, in batches and along sampled trajectories."""

import numpy as np
import pytest
import torch

import ppfkit
from ppfkit.inference.decoding import IncrementalDecoder, RecomputingDecoder, prefill_decoder
from ppfkit.models.inputs.batching import SequenceChunks


class Memoryless(ppfkit.Encoder):
    """Its output depends on the last event alone, so chunking cannot change it."""

    def forward(self, inputs):
        return inputs.tanh()

    def step(self, input, memory):
        return input.tanh(), ()


def make_events(lengths, scale=1.0, **options):
    rng = np.random.default_rng(0)
    times = [scale * (1 + rng.poisson(2.0, length).cumsum()) for length in lengths]  # with ties
    return ppfkit.read_events(times, end="none", **options)


def build_model(events, **settings):
    torch.manual_seed(0)
    model = ppfkit.PPF(hidden=4, **settings)
    model.calibrate(events)
    torch.nn.init.normal_(model.summary_layer.weight, std=0.3)
    return model.eval()


@pytest.mark.parametrize("future", [False, True])
@pytest.mark.parametrize("start", [None, 0])
def test_decayed_counts_match_their_definition(future, start):
    events = make_events([1500, 1, 256, 257, 30, 700], start=start)
    model, chunks = build_model(events), SequenceChunks(events, future)
    batch = chunks.build_batch(np.random.default_rng(0).permutation(len(chunks)), model.device)
    counts = model.compute_decayed_counts(batch).flatten(0, 1)
    actual = counts[torch.cat([batch.event_steps, batch.final_steps])]
    stops = np.append(batch.event_indices, events.offsets[1:][batch.sequence_indices])
    sequences = np.append(events.sequence_indices[batch.event_indices], batch.sequence_indices)
    histories = (events.times[a:b] for a, b in zip(events.offsets[sequences], stops, strict=True))
    rates = model.summary_decay_rates.numpy()
    expected = [np.exp(np.outer(times - times[-1:], rates)).sum(0) for times in histories]
    assert len(expected) >= len(events)
    np.testing.assert_allclose(actual, expected, 1e-5)


def test_state_depends_on_events_before_the_encoders_context():
    late_times = 1000 + np.arange(448.0)
    early_times = np.linspace(0, 10, 192), np.linspace(0, 999, 192)
    events = ppfkit.read_events([np.append(times, late_times) for times in early_times], end="none")
    model = build_model(events)
    assert not torch.allclose(*model.final_states(events), atol=0.01)
    model.set_history_summaries(False)
    assert torch.allclose(*model.final_states(events), atol=1e-6)


@pytest.mark.parametrize("decoder_class", [IncrementalDecoder, RecomputingDecoder])
@torch.no_grad()
def test_decoders_reproduce_the_states_across_chunks(decoder_class):
    events, step_count = make_events([203, 700, 450]), 200
    model = build_model(events, encoder=Memoryless)
    decoder = decoder_class(model)
    decoder_state = prefill_decoder(decoder, model, events.first(-step_count))
    first_times = torch.tensor(events.first_times)
    for remaining_count in range(step_count, 0, -1):
        indices = events.offsets[1:] - remaining_count
        gaps, times = torch.tensor(events.gaps[indices]), torch.tensor(events.times[indices])
        event = gaps, times - first_times, torch.zeros(3, dtype=torch.long), first_times
        decoder_state = decoder.advance(decoder_state, event)
    actual = decoder.compute_states(decoder_state, times)
    torch.testing.assert_close(actual, model.final_states(events), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_summaries_do_not_depend_on_the_time_unit(scale):
    expected, actual = (
        build_model(events).final_states(events)
        for events in (make_events([600, 5]), make_events([600, 5], scale))
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("model_name", ["ppf-d", "ppf-p", "app-lstm", "app-vae"])
def test_published_models_have_no_summaries_or_level(model_name):
    model = ppfkit.fit(make_events([5] * 20), model_name, hidden=4, epochs=1, progress=False)
    assert model.summary_layer is None and model.calendar_level is None


def test_explosive_feedback_stays_within_the_range_of_the_data():
    events = ppfkit.Poisson(1.0).sample(50, t_end=20, seed=0)
    torch.manual_seed(0)
    model = ppfkit.PPF(hidden=2, components=1)
    model.calibrate(events)
    with torch.no_grad():  # The location falls steeply as the recent rate rises.
        for parameter in model.parameters():
            parameter.zero_()
        model.summary_layer.weight[0, 2] = model.state_layer.weight[0, 0] = 1
        model.head.linear.weight[0, 0] = -1.5
    futures = ppfkit.sample_futures(model, events, 4, horizon=5.0, n_events=2000)
    assert futures.lengths.mean() > 10 and futures.lengths.max() < 2000
