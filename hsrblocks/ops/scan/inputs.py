"""The input format shared by all scan backends."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hsrblocks.ops.memory import allocate_buffer


class ScanInputs(NamedTuple):
    """Operands of a scan, which runs one recurrence for each sample, group and channel:

        dt        = softplus(delta[t] + bias)
        state     = exp(dt * A) * state + dt * u[t] * B[t]
        output[t] = sum(state * C[t]) + D * u[t]

    A backend returns the output, with the shape of `u`, and the last state, (batch, groups, channels, state).
    """

    u: Tensor  # (batch, length, groups, channels)
    delta: Tensor  # (batch, length, groups, channels)
    A: Tensor  # (groups, channels, state)
    B: Tensor  # (batch, length, groups, state)
    C: Tensor  # (batch, length, groups, state)
    D: Tensor  # (groups, channels)
    bias: Tensor  # (groups, channels)
    order: Tensor | None  # (groups, length): the position t of each step; the output is not permuted
    softplus: bool

    @property
    def state_dtype(self) -> torch.dtype:
        return torch.promote_types(self.u.dtype, torch.float32)

    @property
    def is_length_last(self) -> bool:
        """Whether the length axis has stride 1, as in mamba-ssm. Outputs and gradients then use that layout too."""
        return self.order is None and self.delta.shape[1] > 1 and self.delta.stride(1) == 1

    def allocate_sequence(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Allocate an uninitialized (..., length, groups, width) tensor in the memory layout of the operands."""
        if not self.is_length_last:
            return allocate_buffer(self.u, *shape, dtype=dtype)
        *batch_shape, length, group_count, width = shape
        return allocate_buffer(self.u, *batch_shape, group_count, width, length, dtype=dtype).movedim(-1, -3).detach()

    def apply_order(self) -> "ScanInputs":
        """Permute the sequences by `order`, for backends that only iterate from the first position to the last."""
        if self.order is None:
            return self
        return self._replace(
            u=self.u.gather(1, _expand_order(self.order, self.u)),
            delta=self.delta.gather(1, _expand_order(self.order, self.delta)),
            B=self.B.gather(1, _expand_order(self.order, self.B)),
            C=self.C.gather(1, _expand_order(self.order, self.C)),
            order=None,
        )

    def restore_order(self, output: Tensor) -> Tensor:
        """Apply the inverse permutation of `apply_order` to `output`."""
        if self.order is None:
            return output
        return torch.zeros_like(output).scatter(1, _expand_order(self.order, output), output)


def _expand_order(order: Tensor, sequence: Tensor) -> Tensor:
    return order.T[None, :, :, None].expand(sequence.shape)
