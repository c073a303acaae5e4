"""Causal sequence encoders, which map the features of events to a summary of each history."""

import math
import numbers
from typing import Any, ClassVar, override

import torch
from torch import Tensor, nn

from ppfkit import legacy_formats
from ppfkit.utils.constructor_config import Configurable

# A recurrent state or KV cache. The first dimension of each tensor is the sequence.
Memory = tuple[Tensor, ...]

_DEFAULT_HEAD_COUNT = 4


class Encoder(Configurable):
    """The base class of causal sequence encoders, which a model takes as `encoder=`.

    A subclass must define `forward`. If it also defines `step`, `sample_futures` decodes
    incrementally, with one call per event. Otherwise it encodes the history again for each event.

    Args:
        inputs: The input width. A model projects each event's features to this width.
        hidden: The output width.

    Examples:
        >>> import ppfkit, torch
        >>> class CumulativeSum(ppfkit.Encoder):
        ...     def forward(self, inputs):
        ...         return inputs.cumsum(1)
        ...     def step(self, input, memory):
        ...         total = input if memory is None else input + memory[0]
        ...         return total, (total,)
        >>> CumulativeSum(1, 1)(torch.ones(1, 3, 1)).flatten()
        tensor([1., 2., 3.])
        >>> ppfkit.PPF(encoder=CumulativeSum(8, 8)).hidden
        8
    """

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.inputs, self.hidden = inputs, hidden

    def forward(self, inputs: Tensor) -> Tensor:
        """Encode every prefix of each sequence.

        No output may depend on a later position or, in evaluation mode, on another sequence.

        Args:
            inputs: [sequence, position, inputs]. In a model, position 0 stands for the empty
                history. Padding is at the end, so a causal encoder needs no mask for it.

        Returns:
            The outputs, [sequence, position, hidden].

        Examples:
            >>> import ppfkit.models.encoders, torch
            >>> encoder, inputs = ppfkit.models.encoders.GRU(3, 8), torch.randn(2, 5, 3)
            >>> torch.allclose(encoder(inputs)[:, :2], encoder(inputs[:, :2]), atol=1e-5)
            True
        """
        raise NotImplementedError

    def step(self, input: Tensor, memory: Memory | None) -> tuple[Tensor, Memory]:
        """Encode one more position of each sequence, with the same result as `forward`.

        Args:
            input: [sequence, inputs], the input at the new position.
            memory: The recurrent state or KV cache that the previous call returned, or None at the
                first position.

        Returns:
            The output, [sequence, hidden], and the new memory. The memory is a tuple of tensors
            whose first dimension is the sequence, and whose shapes are the same at every position.

        Examples:
            >>> import ppfkit.models.encoders, torch
            >>> encoder, inputs = ppfkit.models.encoders.GRU(3, 8), torch.randn(2, 2, 3)
            >>> _, memory = encoder.step(inputs[:, 0], None)
            >>> output, memory = encoder.step(inputs[:, 1], memory)
            >>> torch.allclose(output, encoder(inputs)[:, 1], atol=1e-5)
            True
        """
        raise NotImplementedError

    def after(self, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Memory]:
        """Prefill the memory from padded sequences, so that `step` can continue them.

        By default this calls `step` for each position. Override it only for speed.

        Args:
            inputs: [sequence, position, inputs], padded at the end.
            lengths: [sequence], the number of positions before the padding. Each is at least 1.

        Returns:
            The output and the memory that `step` returns at each sequence's last position.

        Examples:
            >>> import ppfkit.models.encoders, torch
            >>> encoder, inputs = ppfkit.models.encoders.GRU(3, 8), torch.randn(2, 5, 3)
            >>> output, memory = encoder.after(inputs, torch.tensor([5, 2]))
            >>> torch.allclose(output, encoder(inputs)[[0, 1], [4, 1]], atol=1e-5)
            True
        """
        output, memory = self.step(inputs[:, 0], None)
        results = [output.clone(), *(tensor.clone() for tensor in memory)]
        for position in range(1, inputs.shape[1]):
            output, memory = self.step(inputs[:, position], memory)
            is_last = lengths == position + 1
            for result, tensor in zip(results, (output, *memory), strict=True):
                result[is_last] = tensor[is_last]
        return results[0], tuple(results[1:])


class _RNNEncoder(Encoder):
    rnn_class: ClassVar[type[nn.LSTM | nn.GRU]]

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(inputs, hidden)
        self.rnn = self.rnn_class(inputs, hidden, batch_first=True)

    @override
    def forward(self, inputs: Tensor) -> Tensor:
        return self.rnn(inputs)[0]

    @staticmethod
    def _unpack_state(state: Tensor | Memory) -> tuple[Tensor, Memory]:
        """Convert the RNN's final state to an output and a memory, without the layer dimension."""
        memory = tuple(tensor[0] for tensor in (state if isinstance(state, tuple) else (state,)))
        return memory[0], memory

    @override
    def step(self, input: Tensor, memory: Memory | None) -> tuple[Tensor, Memory]:
        state: Tensor | Memory | None = None
        if memory is not None:
            tensors = tuple(tensor[None] for tensor in memory)
            state = tensors if self.rnn_class is nn.LSTM else tensors[0]
        return self._unpack_state(self.rnn(input[:, None], state)[1])

    @override
    def after(self, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Memory]:
        packed = nn.utils.rnn.pack_padded_sequence(
            inputs, lengths.cpu(), batch_first=True, enforce_sorted=False
        )
        return self._unpack_state(self.rnn(packed)[1])


class LSTM(_RNNEncoder):
    """A one-layer LSTM, the default encoder. Its memory is the hidden state and the cell state.

    Args:
        inputs: The input width. A model resizes it to the width of an event's features.
        hidden: The output width.

    Attributes:
        rnn: The `torch.nn.LSTM`.

    Examples:
        >>> import ppfkit
        >>> from ppfkit.models.encoders import LSTM
        >>> ppfkit.PPF(encoder=LSTM(1, 16)).encoder.rnn
        LSTM(4, 16, batch_first=True)
    """

    rnn_class = nn.LSTM


class GRU(_RNNEncoder):
    """A one-layer gated recurrent unit, `encoder="gru"`. Its memory is the hidden state.

    Args:
        inputs: The input width. A model resizes it to the width of an event's features.
        hidden: The output width.

    Attributes:
        rnn: The `torch.nn.GRU`.

    Examples:
        >>> import ppfkit
        >>> ppfkit.PPF(hidden=16, encoder="gru").encoder.rnn
        GRU(4, 16, batch_first=True)
    """

    rnn_class = nn.GRU


class _Block(nn.Module):
    """A pre-norm Transformer block: self-attention and then an MLP, each with a residual."""

    def __init__(self, hidden: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, 3 * hidden))
        self.mix = nn.Linear(hidden, hidden)
        self.mlp = nn.Sequential(
            nn.LayerNorm(hidden),
            nn.Linear(hidden, 2 * hidden),
            nn.GELU(),
            nn.Linear(2 * hidden, hidden),
        )

    def forward(self, x: Tensor, kv_cache: Tensor | None, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output and the extended KV cache, [sequence, position, 2, head, width]."""
        qkv = self.project(x).unflatten(-1, (3, self.heads, -1))
        kv_cache = qkv[:, :, 1:] if kv_cache is None else torch.cat([kv_cache, qkv[:, :, 1:]], 1)
        query, key, value = (t.transpose(1, 2) for t in (qkv[:, :, 0], *kv_cache.unbind(2)))
        attention = nn.functional.scaled_dot_product_attention(query, key, value, bias)
        x = x + self.mix(attention.transpose(1, 2).flatten(2))
        return x + self.mlp(x), kv_cache


def _validate_transformer_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < 1:
            raise ValueError(f"{name} must be a positive integer; got {name}={size!r:.60}")
    hidden, heads = sizes["hidden"], sizes.get("heads", 1)
    if hidden % heads:
        raise ValueError(
            f"hidden must be a multiple of heads; got hidden={hidden}, heads={heads}. "
            "Change either, or omit heads."
        )


class Transformer(Encoder):
    """A causal Transformer with sliding-window attention, `encoder="transformer"`.

    Positions are encoded by an attention bias that decreases linearly with distance (ALiBi; Press
    et al., 2022). The memory is the number of positions so far and each layer's KV cache. The
    window bounds that cache, so the time and memory of `step` are constant.

    Args:
        inputs: The input width. A model projects each event's features to this width.
        hidden: The output width, and the width of every block.
        layers: The number of blocks.
        heads: The number of attention heads. It must divide `hidden`. By default it is the largest
            of 4, 2 and 1 that does.
        window: The number of positions that each layer attends to, including the current one.

    Raises:
        ValueError: If an argument is not a positive integer, or `heads` does not divide `hidden`.

    Examples:
        >>> import ppfkit.models.encoders, torch
        >>> encoder = ppfkit.models.encoders.Transformer(3, 8, layers=1, window=4)
        >>> inputs = torch.randn(1, 10, 3)
        >>> torch.allclose(encoder(inputs)[:, -1], encoder(inputs[:, -4:])[:, -1], atol=1e-5)
        True
    """

    def __init__(
        self, inputs: int, hidden: int, layers: int = 2, heads: int | None = None, window: int = 32
    ) -> None:
        super().__init__(inputs, hidden)
        if not legacy_formats.IS_REBUILDING.get():
            sizes = {"inputs": inputs, "hidden": hidden, "layers": layers, "window": window}
            _validate_transformer_sizes(**sizes, **({} if heads is None else {"heads": heads}))
        self.heads = math.gcd(hidden, _DEFAULT_HEAD_COUNT if heads is None else heads)
        self.window = window
        self.first = nn.Identity() if inputs == hidden else nn.Linear(inputs, hidden)
        self.blocks = nn.ModuleList(_Block(hidden, self.heads) for _ in range(layers))
        self.last = nn.LayerNorm(hidden)

    def _compute_bias(self, distances: Tensor, mask: Tensor, inputs: Tensor) -> Tensor:
        """Return [..., head, query, key]. The heads' slopes range from 1 down to 1 / window."""
        exponents = torch.linspace(0, 1, self.heads, dtype=inputs.dtype, device=inputs.device)
        slopes = self.window ** -exponents[:, None, None]
        return (-slopes * distances).where(mask, -math.inf)

    def _apply_blocks(
        self, inputs: Tensor, kv_caches: list, bias: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        x, new_kv_caches = self.first(inputs), []
        for block, kv_cache in zip(self.blocks, kv_caches, strict=True):
            x, kv_cache = block(x, kv_cache, bias)
            new_kv_caches.append(kv_cache)
        return self.last(x), new_kv_caches

    def _encode_sequences(self, inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        positions = torch.arange(inputs.shape[1], device=inputs.device)
        distances = positions[:, None] - positions
        bias = self._compute_bias(distances, (distances >= 0) & (distances < self.window), inputs)
        return self._apply_blocks(inputs, [None] * len(self.blocks), bias[None])

    @override
    def forward(self, inputs: Tensor) -> Tensor:
        return self._encode_sequences(inputs)[0]

    @override
    def after(self, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Memory]:
        outputs, kv_caches = self._encode_sequences(inputs)
        rows = torch.arange(len(inputs), device=inputs.device)
        positions = lengths[:, None] + torch.arange(1 - self.window, 0, device=inputs.device)
        windows = (kv_cache[rows[:, None], positions.clamp(min=0)] for kv_cache in kv_caches)
        return outputs[rows, lengths - 1], (lengths, *windows)

    @override
    def step(self, input: Tensor, memory: Memory | None) -> tuple[Tensor, Memory]:
        if memory is None:
            return self.after(input[:, None], input.new_ones(len(input), dtype=torch.long))
        lengths, *kv_caches = memory
        distances = torch.arange(self.window - 1, -1, -1, device=input.device)
        bias = self._compute_bias(distances, distances <= lengths[:, None, None, None], input)
        outputs, kv_caches = self._apply_blocks(input[:, None], kv_caches, bias)
        return outputs[:, 0], (lengths + 1, *(kv_cache[:, 1:] for kv_cache in kv_caches))


ENCODERS: dict[str, type[Encoder]] = {"lstm": LSTM, "gru": GRU, "transformer": Transformer}
EncoderChoice = str | Encoder | type[Encoder]


def build_encoder(choice: EncoderChoice, feature_count: int, hidden: int) -> Encoder:
    """Return the encoder for a model's `encoder` argument. An instance is returned unchanged."""
    if isinstance(choice, Encoder):
        return choice
    cls = ENCODERS.get(choice) if isinstance(choice, str) else choice
    if not (isinstance(cls, type) and issubclass(cls, Encoder)):
        raise ValueError(
            f"encoder must be one of {list(ENCODERS)} or a ppfkit.Encoder, not {choice!r:.60}"
        )
    return cls(feature_count if cls in (LSTM, GRU) else hidden, hidden)


def _resize_weight(weight: Tensor, column_count: int) -> Tensor:
    """Truncate the columns of `weight`, or pad them with zeros."""
    padding = column_count - weight.shape[1]
    return nn.Parameter(nn.functional.pad(weight.detach(), (0, padding))) if padding else weight


def resize_input_projection(
    encoder: Encoder, projection: nn.Module, feature_count: int
) -> nn.Module:
    """Return the layer from `feature_count` features to `encoder`, keeping existing weights."""
    if isinstance(projection, nn.Identity) and type(encoder) in (LSTM, GRU):
        # These need no projection, since their input weights are resized instead.
        rnn: Any = encoder.rnn
        encoder.inputs = rnn.input_size = feature_count
        rnn.weight_ih_l0 = _resize_weight(rnn.weight_ih_l0, feature_count)
    elif isinstance(projection, nn.Linear) and projection.out_features == encoder.inputs:
        projection.in_features = feature_count
        projection.weight = _resize_weight(projection.weight, feature_count)
    else:
        projection = nn.Linear(feature_count, encoder.inputs)
    return projection
