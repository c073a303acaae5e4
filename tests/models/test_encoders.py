"""Every encoder is causal, and its incremental decoding matches its `forward`."""

import json
import sys

import numpy as np
import pytest
import torch

import ppfkit
from ppfkit import legacy_formats
from ppfkit.inference.decoding import (
    IncrementalDecoder,
    RecomputingDecoder,
    prefill_decoder,
    select_decoder,
)
from ppfkit.models.dummy import make_dummy_events
from ppfkit.models.encoders import ENCODERS, Transformer
from ppfkit.models.eval_mode import use_eval_mode
from ppfkit.models.inputs.batching import CHUNK_STRIDE, SEQUENCE_CHUNK_SIZE
from ppfkit.training.checkpoint import Checkpoint


class DecayEncoder(ppfkit.Encoder):
    """A custom encoder that defines `step` and inherits `after`."""

    def __init__(self, inputs, hidden, decay=0.5):
        super().__init__(inputs, hidden)
        self.decay, self.layer = decay, torch.nn.Linear(inputs, hidden)

    def forward(self, inputs):
        lags = torch.arange(inputs.shape[1])[:, None] - torch.arange(inputs.shape[1])
        return ((self.decay ** lags.clamp(min=0)).tril().to(inputs) @ self.layer(inputs)).tanh()

    def step(self, input, memory):
        total = self.layer(input) + (0 if memory is None else self.decay * memory[0])
        return total.tanh(), (total,)


class ForwardOnlyEncoder(DecayEncoder):
    step = ppfkit.Encoder.step


class WrongStepEncoder(DecayEncoder):
    def step(self, input, memory):
        return super().step(input, None)


@pytest.mark.parametrize("encoder_class", [*ENCODERS.values(), DecayEncoder])
def test_encoder_is_causal_and_step_matches_forward(encoder_class):
    encoder, inputs = encoder_class(5, 12), torch.randn(3, 75, 5, requires_grad=True)
    expected = encoder(inputs)
    (grad_inputs,) = torch.autograd.grad((expected[1, 40] * torch.randn(12)).sum(), inputs)
    assert grad_inputs[1, 38:41].any(1).all()
    assert not grad_inputs[1, 41:].any() and not grad_inputs[[0, 2]].any()
    rows = torch.arange(3)
    for lengths in torch.tensor([[1, 1, 1], [1, 44, 7]]):
        if lengths.max() > 1:
            output, memory = encoder.after(inputs, lengths)
        else:
            output, memory = encoder.step(inputs[:, 0], None)
        for offset in range(30):
            positions = lengths + offset
            torch.testing.assert_close(output, expected[rows, positions - 1], atol=1e-5, rtol=1e-4)
            shapes = [tensor.shape for tensor in memory]
            output, memory = encoder.step(inputs[rows, positions], memory)
            assert [tensor.shape for tensor in memory] == shapes


class CustomStatesModel(ppfkit.PPF):
    def states(self, batch):
        return super().states(batch).flip(1)


@pytest.mark.filterwarnings("ignore:WrongStepEncoder.step disagrees")
@pytest.mark.parametrize(
    ("model_class", "encoder", "decoder_class"),
    [
        *((ppfkit.PPF, name, IncrementalDecoder) for name in ENCODERS),
        (ppfkit.PPFP, "transformer", IncrementalDecoder),
        (ppfkit.PPF, DecayEncoder, IncrementalDecoder),
        (ppfkit.PPF, ForwardOnlyEncoder, RecomputingDecoder),
        (ppfkit.PPF, WrongStepEncoder, RecomputingDecoder),
        (CustomStatesModel, "lstm", RecomputingDecoder),
    ],
)
def test_decoder_states_match_final_states(model_class, encoder, decoder_class):
    model = model_class(3, hidden=8, encoder=encoder)
    lengths = [50, 20]
    if decoder_class is RecomputingDecoder:  # It is exact across a chunk boundary too.
        lengths = [SEQUENCE_CHUNK_SIZE + 3, SEQUENCE_CHUNK_SIZE + CHUNK_STRIDE + 1]
    events, step_count = make_dummy_events(model, [*lengths, 7]), 6
    with use_eval_mode(model, 0):
        decoder = select_decoder(model)
        state = prefill_decoder(decoder, model, events.first(-step_count))
        first_times = torch.tensor(events.first_times)
        for indices in events.offsets[1:] - np.arange(step_count, 0, -1)[:, None]:
            gaps, times, marks = (
                torch.tensor(array[indices]) for array in (events.gaps, events.times, events.marks)
            )
            state = decoder.advance(state, (gaps, times - first_times, marks, first_times))
        torch.testing.assert_close(decoder.compute_states(state, times), model.final_states(events))
    assert type(decoder) is decoder_class


class LookaheadEncoder(DecayEncoder):
    def forward(self, inputs):
        return self.layer(inputs + inputs.roll(-1, 1))


class BlockwiseEncoder(DecayEncoder):
    def forward(self, inputs):
        block_indices = torch.arange(inputs.shape[1]) // 2
        return self.layer((block_indices[:, None] == block_indices).to(inputs) @ inputs)


class NonTupleMemoryEncoder(DecayEncoder):
    def step(self, input, memory):
        return self.layer(input), input


@pytest.mark.parametrize(
    ("encoder_class", "message"),
    [
        (LookaheadEncoder, "on later events"),
        (BlockwiseEncoder, "on later events"),
        (NonTupleMemoryEncoder, "tuple of tensors"),
    ],
)
def test_fit_rejects_an_invalid_encoder(encoder_class, message):
    with pytest.raises(ValueError, match=message):
        ppfkit.fit(ppfkit.Poisson(1.0).sample(30, 8), encoder=encoder_class)


def test_encoder_argument_of_the_wrong_type_raises():
    with pytest.raises(ValueError, match=r"encoder must be one of .*gru"):
        ppfkit.PPF(encoder=torch.nn.GRU(4, 4))


def test_subclass_with_an_lstm_attribute_trains_and_saves(tmp_path):
    class LSTMCellModel(ppfkit.PPFD):
        def __init__(self, marks):
            super().__init__(marks, hidden=4)
            self.lstm = torch.nn.LSTMCell(4, 4)

        def state_at(self, outputs, times):
            return super().state_at(self.lstm(outputs)[0], times)

    events = ppfkit.Poisson(1.0).sample(30, 8, seed=0)
    model = ppfkit.fit(events, LSTMCellModel, epochs=1, out=tmp_path, progress=False)
    torch.testing.assert_close(ppfkit.load(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize(("hidden", "heads"), [(33, 8), (6, 4), (4, 8)])
def test_transformer_rejects_heads_that_do_not_divide_hidden(hidden, heads):
    with pytest.raises(ValueError, match=f"hidden={hidden}, heads={heads}"):
        Transformer(8, hidden, heads=heads)


@pytest.mark.parametrize("name", ["inputs", "hidden", "layers", "heads", "window"])
@pytest.mark.parametrize("value", [0, -2, 2.0, "2", True])
def test_transformer_rejects_a_size_that_is_not_a_positive_integer(name, value):
    with pytest.raises(ValueError, match=f"positive integer; got {name}={value!r}"):
        Transformer(**{"inputs": 8, "hidden": 8, name: value})


@pytest.mark.parametrize(("hidden", "expected"), [(33, 1), (6, 2), (np.int64(16), 4)])
def test_default_head_count_divides_hidden(hidden, expected):
    assert ppfkit.PPF(hidden=hidden, encoder="transformer").encoder.heads == expected


class EightHeadModel(ppfkit.APPLSTM):
    def __init__(self, marks=0):
        super().__init__(marks, encoder=Transformer(4, 6, heads=8))


@pytest.mark.parametrize(
    "build_model", [lambda: ppfkit.APPLSTM(encoder=Transformer(4, 6, 1, 8)), EightHeadModel]
)
def test_model_saved_with_reduced_heads_loads_and_saves_again(build_model, tmp_path):
    with legacy_formats.accept_saved_arguments():  # As format 2 constructed it.
        model = build_model().eval()
    ppfkit.save(model, tmp_path / "first")
    ppfkit.save(ppfkit.load(tmp_path / "first"), tmp_path / "second")
    loaded, inputs = ppfkit.load(tmp_path / "second"), torch.randn(2, 5, 4)
    assert loaded.encoder.heads == 2
    assert torch.equal(loaded.encoder(inputs), model.encoder(inputs))
    with pytest.raises(ValueError, match="hidden=6, heads=8"):
        build_model()


def test_unfinished_run_with_reduced_heads_resumes(tmp_path, monkeypatch):
    events, write_checkpoint = ppfkit.Poisson(1.0).sample(30, 8, seed=0), Checkpoint.write
    options = {"out": tmp_path, "epochs": 2, "progress": False}

    def write_format_2_checkpoint_and_exit(checkpoint):
        architecture, model = checkpoint._architecture, checkpoint.state.model
        identity = model.name, model.settings, architecture["replaced_modules"]
        checkpoint._fingerprint = checkpoint._compute_fingerprint(identity)
        write_checkpoint(checkpoint)
        sys.exit(json.dumps(checkpoint.state.curve))

    with legacy_formats.accept_saved_arguments():
        model = ppfkit.APPLSTM(encoder=Transformer(4, 6, heads=8))
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(Checkpoint, "write", write_format_2_checkpoint_and_exit)
        ppfkit.fit(events, model, **options)
    with pytest.raises(FileExistsError, match="unfinished run"):
        ppfkit.fit(events, ppfkit.APPLSTM(encoder=Transformer(4, 6, heads=3)), **options)
    model = ppfkit.fit(events, ppfkit.APPLSTM(encoder=Transformer(4, 6, heads=2)), **options)
    assert model.curve[:1] == json.loads(exit_info.value.code)
