"""The Muon optimizer, batched for networks with many small weight matrices.

The versions in timm and PyTorch orthogonalize one matrix at a time, which takes longer than the rest of the step.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
MIN_MATRIX_SIZE = 16  # matrices whose smaller dimension is below this use AdamW
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Keller Jordan's quintic iteration
NEWTON_SCHULZ_STEPS = 5
ADAMW_UPDATE_RMS = 0.2  # Muon updates are scaled to this typical RMS, so that both share one learning rate
MIN_BUCKET_ROWS = 64  # on a GPU, all matrices with up to this many rows are in one batch


class BatchedMuon(torch.optim.AdamW):
    """Muon (orthogonalized Nesterov momentum) for weight matrices, and AdamW for all other parameters.

    Args:
        parameters: Parameters or parameter groups.
        lr: Learning rate of both methods.
        widest: Matrices whose smaller dimension exceeds this also use AdamW. On a CPU, orthogonalizing the few large
            matrices of HSRMamba takes a fifth of its step.
        **options: Passed to `torch.optim.AdamW`.
    """

    def __init__(self, parameters: Any, lr: float, *, widest: float = math.inf, **options: Any) -> None:
        super().__init__(parameters, lr, **options)
        self.max_matrix_size = float(widest)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights = [
                parameter
                for parameter in group["params"]
                if parameter.grad is not None and MIN_MATRIX_SIZE <= _get_matrix_size(parameter) <= self.max_matrix_size
            ]
            if weights:
                self._apply_muon_update(weights, group["lr"], group["weight_decay"])
        return super().step(closure)

    def _apply_muon_update(self, weights: list[Any], lr: Any, weight_decay: float) -> None:
        """Update `weights`, and clear their gradients so that AdamW skips them."""
        for weight in weights:
            if not self.state[weight]:  # AdamW.load_state_dict expects a `step` in every parameter's state
                self.state[weight].update(step=weight.new_zeros(()), momentum=torch.zeros_like(weight))
        gradients = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        updates = list(torch._foreach_lerp(gradients, momenta, MOMENTUM))  # Nesterov momentum
        _orthogonalize_in_place([_view_as_matrix(update) for update in updates])
        update_scales = [ADAMW_UPDATE_RMS * max(len(weight), weight[0].numel()) ** 0.5 for weight in weights]
        torch._foreach_mul_(updates, update_scales)
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        torch._foreach_mul_(updates, lr)  # not `alpha`, because lr is a tensor in a CUDA graph
        torch._foreach_sub_(weights, updates)
        for weight in weights:
            weight.grad = None


def _get_matrix_size(weight: Tensor) -> int:
    """Return the smaller dimension of a linear or conv2d weight as a matrix, or 0 for any other parameter."""
    return min(len(weight), weight.numel() // len(weight)) if weight.dim() in (2, 4) else 0


def _view_as_matrix(weight: Tensor) -> Tensor:
    """Return a 2D view with no more rows than columns. Orthogonalization does not depend on the column order."""
    matrix = (weight if weight.is_contiguous() else weight.movedim(1, -1)).view(len(weight), -1)
    return matrix if len(matrix) <= matrix.shape[1] else matrix.T


def _orthogonalize_in_place(matrices: list[Tensor]) -> None:
    """Move the singular values of each matrix close to 1.

    A CPU batches matrices of equal shape. A GPU batches by the next power of two of the row count, with zero padding.
    """
    batches = defaultdict(list)
    for matrix in matrices:
        bucket = matrix.shape if matrix.is_cpu else (max(len(matrix), MIN_BUCKET_ROWS) - 1).bit_length()
        batches[bucket].append(matrix)
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for batch in batches.values():
        row_count = max(matrix.shape[0] for matrix in batch)
        column_count = max(matrix.shape[1] for matrix in batch)
        padded = batch[0].new_zeros(len(batch), row_count, column_count)
        views = [entry[: len(matrix), : matrix.shape[1]] for entry, matrix in zip(padded, batch, strict=True)]
        torch._foreach_copy_(views, batch)
        x = padded / torch.linalg.matrix_norm(padded, keepdim=True).clamp(min=1e-20)
        if x.is_cuda or (x.is_cpu and torch.cpu._is_avx512_bf16_supported()):
            x = x.bfloat16()  # the iteration is approximate by design
        for _ in range(NEWTON_SCHULZ_STEPS):
            gram = x @ x.mT
            x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
        padded.copy_(x)
        torch._foreach_copy_(batch, views)
