"""Custom vector fields: a user's module, where `module(z, t, context)` returns dz/dt."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ppfkit.flow.precision import to_float64
from ppfkit.utils import torch_compat

VelocityFunction = Callable[[Tensor, Tensor, Tensor | None], Tensor]

# A field is validated on a small batch, and then on a reordered subset of that batch.
_CHECK_POINT_COUNT, _CHECK_SUBSET_INDICES = 8, (7, 5, 6)
_CHECK_SPACING = 0.05
# These exceed the rounding differences between batch sizes. The first applies to the largest value.
_CHECK_RTOL, _CHECK_ATOL = 1e-3, 1e-5
# Weight rows with a smaller norm can hide their inputs from error control, so the auxiliary field
# perturbs them by about this much.
_SMALL_WEIGHT_NORM = 0.1

_BATCH_DEPENDENCE_MESSAGE = (
    "the field mixes points: its value at one depends on the others in the batch, as with "
    "BatchNorm in training or a mean over z. It must evaluate each point independently."
)
_NONDETERMINISM_MESSAGE = (
    "the field is not deterministic: it returned different values for the same input. Remove "
    "dropout and other randomness from it, or call .eval()."
)
_DETACHED_INPUT_MESSAGE = (
    "the field depends on z in a way that autograd cannot follow, such as through detach() or "
    "NumPy. The flow needs dh/dz."
)


class CustomField:
    """A snapshot of the user's module at one call of the flow.

    The backward pass evaluates the field again, when the module's hooks, attributes or weights may
    have changed. So it uses a shallow copy, into which `weights` (the parameters, followed by the
    buffers) are substituted.
    """

    def __init__(self, module: nn.Module) -> None:
        parameters = dict(module.named_parameters())
        self._original_tensors: list[Tensor] = [*parameters.values(), *module.buffers()]
        self._snapshot = torch_compat.map_module_tensors(module, lambda tensor: tensor)
        self.parameter_names = list(parameters)
        self.weights = [*parameters.values(), *(buffer.clone() for buffer in module.buffers())]
        # During the forward call the module itself runs, so that its counters and hooks see it.
        self.live_module: nn.Module | None = module
        self._is_validated = self._is_stateful = False

    def _copy_module(self, weights: list[Tensor]) -> nn.Module:
        """Copy the snapshot with `weights`. Buffers are cloned, since a module may mutate them."""
        parameter_count = len(self.parameter_names)
        buffers = [buffer.clone() for buffer in weights[parameter_count:]]
        replacements = dict(
            zip(map(id, self._original_tensors), weights[:parameter_count] + buffers, strict=True)
        )
        pairs = zip(weights, self._original_tensors, strict=True)
        is_upcast = any(weight.dtype != original.dtype for weight, original in pairs)

        def replace_tensor(tensor: Tensor) -> Tensor:
            if id(tensor) in replacements:
                return replacements[id(tensor)]
            return to_float64(tensor) if is_upcast else tensor

        return torch_compat.map_module_tensors(self._snapshot, replace_tensor)

    def get_velocity_function(self, weights: list[Tensor]) -> VelocityFunction:
        if self._is_stateful:  # Like spectral_norm in training. Each evaluation gets a fresh state.
            return lambda *inputs: self._copy_module(weights)(*inputs)
        if self.live_module is not None and all(map(operator.is_, weights, self.weights)):
            return self.live_module
        return self._copy_module(weights)

    def bind_weights(self, weights: list[Tensor]) -> "BoundField":
        return BoundField(self, weights)

    def exclude_constant_buffers(self, needs_grad: list[bool]) -> list[bool]:
        """Clear the flag of each buffer without `requires_grad`, since a module may mutate it."""
        buffer_indices = range(len(self.parameter_names), len(self.weights))
        return [
            is_needed and (i not in buffer_indices or self.weights[i].requires_grad)
            for i, is_needed in enumerate(needs_grad)
        ]

    def uses_external_tensors(self, x: Tensor, context: Tensor | None) -> bool:
        """Return whether the field uses a differentiated tensor that it does not register."""
        module = self._copy_module([weight.detach() for weight in self.weights])
        velocity = _evaluate_and_validate(module, *_build_check_inputs(x, context))
        return torch_compat.is_differentiated(velocity)

    def supports_float64(self, x: Tensor, context: Tensor | None, weights: list[Tensor]) -> bool:
        inputs = _build_check_inputs(x.double(), None if context is None else context.double())
        try:
            with torch.no_grad():
                module = self._copy_module(list(map(to_float64, weights)))
                return module(*inputs).dtype == torch.float64
        except RuntimeError:  # It uses float32 tensors that belong to no module.
            return False

    def validate_pointwise(self, x: Tensor, context: Tensor | None, weights: list[Tensor]) -> None:
        """Raise unless the velocity is a deterministic, differentiable function of each point."""
        if self._is_validated:
            return
        self._is_validated = True
        z, t, rows = _build_check_inputs(x, context)
        function = self.get_velocity_function(weights)
        batch_velocity = _evaluate_and_validate(function, z, t, rows)
        if isinstance(function, nn.Module):
            initial_buffers = weights[len(self.parameter_names) :]
            self._is_stateful = not all(map(torch.equal, function.buffers(), initial_buffers))

        function = self.get_velocity_function([weight.detach() for weight in weights])
        subset = list(_CHECK_SUBSET_INDICES)
        subset_z, subset_t = z[subset].requires_grad_(), t[subset]
        subset_rows = None if rows is None else rows[subset]
        with torch.enable_grad():
            subset_velocity = _evaluate_and_validate(function, subset_z, subset_t, subset_rows)
        if not _is_close(subset_velocity, batch_velocity[subset]):
            if _is_close(function(z, t, rows), batch_velocity):
                raise ValueError(_BATCH_DEPENDENCE_MESSAGE)
            raise ValueError(_NONDETERMINISM_MESSAGE)

        # The Jacobian reveals a dependence on other points that is too weak for the values to show.
        one_hot = (torch.arange(len(subset), device=z.device) == 0).to(z.dtype)
        if compute_gradients(subset_velocity, [subset_z], one_hot)[0][1:].nan_to_num(0, 0, 0).any():
            raise ValueError(_BATCH_DEPENDENCE_MESSAGE)
        if not subset_velocity.requires_grad:
            shifted_velocity = function(subset_z + _CHECK_SPACING, subset_t, subset_rows)
            if not _is_close(shifted_velocity, subset_velocity):
                raise ValueError(_DETACHED_INPUT_MESSAGE)


class BoundField:
    """A custom field with fixed weights, as a `mlp.Field`.

    Its auxiliary state integrates the same field with its small weights enlarged.
    """

    def __init__(self, field: CustomField, weights: list[Tensor]) -> None:
        self._field, self._weights = field, weights
        self._function = field.get_velocity_function(weights)

    def compute_velocity(self, z: Tensor, t: Tensor, bias: Tensor | None) -> Tensor:
        return _evaluate_flattened(self._function, z, t, bias)

    def compute_rates(self, z: Tensor, t: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        if torch_compat.are_transforms_active() or not (
            z.requires_grad and torch.is_grad_enabled()
        ):
            velocity, vjp, *_ = torch.func.vjp(lambda z: self.compute_velocity(z, t, bias), z)
            return velocity, vjp(torch.ones_like(z))[0]
        velocity = self.compute_velocity(z, t, bias)
        return velocity, compute_gradients(velocity, [z], torch.ones_like(z), create_graph=True)[0]

    def compute_rates_with_aux(self, z: Tensor, t: Tensor, bias: Tensor | None) -> Tensor:
        rates = list(_compute_detached_rates(self._function, z, t, bias))
        if self._aux_function is not None:
            aux_rates = _compute_detached_rates(self._aux_function, z, t, bias)
            # The perturbed weights may be outside the field's domain.
            rates += (rate.nan_to_num(0, 0, 0) for rate in aux_rates)
        return torch.stack(rates)

    @functools.cached_property
    def _aux_function(self) -> VelocityFunction | None:
        """The field with perturbed weights, or None if no weight is small.

        A zero weight hides features from error control that its gradient still depends on.
        """
        weights, is_perturbed = [weight.detach() for weight in self._weights], False
        for i, name in enumerate(self._field.parameter_names):
            weight = weights[i]
            if name.endswith("bias") or not weight.is_floating_point() or not weight.numel():
                continue
            fan_in = weight[0].numel() if weight.dim() > 1 else weight.numel()
            amplitude = _SMALL_WEIGHT_NORM / math.sqrt(fan_in)
            if weight.norm() < amplitude * math.sqrt(weight.numel()) or not weight.all():
                indices = torch.arange(weight.numel(), device=weight.device).to(weight)
                chirp = (amplitude * indices.square().cos()).view(weight.shape)
                # Move away from zero, so that a scale parameter keeps its sign.
                weights[i] = weight + chirp.copysign(weight).where(weight != 0, chirp)
                is_perturbed = True
        return self._field.get_velocity_function(weights) if is_perturbed else None


def compute_gradients(
    output: Tensor,
    inputs: list[Tensor],
    cotangent: Tensor,
    retain_graph: bool = False,
    create_graph: bool = False,
) -> list[Tensor]:
    """Call `autograd.grad`, with zeros for the inputs that `output` does not depend on."""
    gradients: Sequence[Tensor | None] = [None] * len(inputs)
    if output.requires_grad and inputs:
        gradients = torch.autograd.grad(
            output, inputs, cotangent, retain_graph or create_graph, create_graph, allow_unused=True
        )
    return [
        torch.zeros_like(tensor) if gradient is None else gradient
        for gradient, tensor in zip(gradients, inputs, strict=True)
    ]


def _evaluate_flattened(
    function: VelocityFunction, z: Tensor, t: Tensor, context: Tensor | None
) -> Tensor:
    """Evaluate `function`, which takes [points], at `z` and `t` that may be [stages, points]."""
    if z.dim() == 1:
        return function(z, t, context)
    repeated_context = None if context is None else context.repeat(len(z), 1)
    return function(z.flatten(), t.flatten(), repeated_context).view(z.shape)


def _compute_detached_rates(
    function: VelocityFunction, z: Tensor, t: Tensor, context: Tensor | None
) -> tuple[Tensor, Tensor]:
    z = z.detach().requires_grad_()
    with torch.enable_grad():
        velocity = _evaluate_flattened(function, z, t, context)
        return velocity.detach(), compute_gradients(velocity, [z], torch.ones_like(z))[0]


def _build_check_inputs(x: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return distinct z, t and context near the first input, so probably in the field's domain."""
    indices = torch.arange(_CHECK_POINT_COUNT, device=x.device)
    first_x = x.detach()[(0,) * x.dim()].nan_to_num(0, 0, 0)
    t = (indices.to(x.dtype) + 0.5) / _CHECK_POINT_COUNT
    rows = None if context is None else context.detach()[indices % len(context)].nan_to_num(0, 0, 0)
    return first_x + _CHECK_SPACING * indices.to(x.dtype), t, rows


def _evaluate_and_validate(
    function: VelocityFunction, z: Tensor, t: Tensor, context: Tensor | None
) -> Tensor:
    velocity = function(z, t, context)
    if not isinstance(velocity, Tensor):
        raise TypeError(f"the field must return a tensor, not {type(velocity).__name__}")
    if velocity.shape != z.shape:
        raise ValueError(
            f"the field must return dz/dt in the shape of z, which was {tuple(z.shape)}, but it "
            f"returned shape {tuple(velocity.shape)}"
        )
    if velocity.dtype != z.dtype:
        raise TypeError(f"the field must return the dtype of z, {z.dtype}, not {velocity.dtype}")
    return velocity


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    actual, expected = actual.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0)
    return bool((actual - expected).abs().max() <= _CHECK_ATOL + _CHECK_RTOL * expected.abs().max())
