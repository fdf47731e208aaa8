"""Parallel scan in plain PyTorch, for any device and dtype. It stores the states of one chunk at a time."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hsrblocks.ops.scan import reference
from hsrblocks.ops.scan.inputs import ScanInputs
from hsrblocks.ops.torch_private import is_differentiating_functionally

CPU_ELEMENTS_PER_CHUNK = 2**19  # fits in the cache
GPU_ELEMENTS_PER_CHUNK = 2**24  # amortizes the kernel launches
MIN_CHUNK_LENGTH = 16


def compute_scan(inputs: ScanInputs) -> tuple[Tensor, Tensor]:
    return reference.compute_scan(inputs, _compute_recurrence)


def _compute_recurrence(u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    batch_size, length, _, _ = u.shape
    state = u.new_zeros(batch_size, *A.shape)
    elements_per_chunk = CPU_ELEMENTS_PER_CHUNK if u.is_cpu else GPU_ELEMENTS_PER_CHUNK
    chunk_length = max(elements_per_chunk // max(state.numel(), 1), MIN_CHUNK_LENGTH)
    # torch.func does not support the saved-tensor hooks that checkpointing uses.
    use_checkpointing = chunk_length < length and torch.is_grad_enabled() and not is_differentiating_functionally()
    split_sequences = [sequence.split(chunk_length, 1) for sequence in (u, dt, B, C)]
    outputs = []
    for chunk in zip(*split_sequences, strict=True):
        if use_checkpointing:
            output, state = checkpoint(_scan_chunk, state, A, *chunk, use_reentrant=False, preserve_rng_state=False)
        else:
            output, state = _scan_chunk(state, A, *chunk)
        outputs.append(output)
    return torch.cat(outputs, 1), state


def _scan_chunk(state: Tensor, A: Tensor, u: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    states = _compute_states(
        initial_state=state[:, None],
        decay=(dt[..., None] * A).exp(),
        increment=(dt * u)[..., None] * B[:, :, :, None],
    )
    return (states * C[:, :, :, None]).sum(-1), states[:, -1].clone()


def _compute_states(initial_state: Tensor, decay: Tensor, increment: Tensor) -> Tensor:
    """Solve state[t] = decay[t] * state[t - 1] + increment[t] along axis 1 by recursively merging pairs of steps."""
    length = decay.shape[1]
    if length == 1:
        return increment.addcmul(decay, initial_state)
    if length % 2:
        states = _compute_states(initial_state, decay[:, :-1], increment[:, :-1])
        last_state = _compute_states(states[:, -1:], decay[:, -1:], increment[:, -1:])
        return torch.cat([states, last_state], 1)
    even_decay, odd_decay = decay.unflatten(1, (-1, 2)).unbind(2)
    even_increment, odd_increment = increment.unflatten(1, (-1, 2)).unbind(2)
    odd_states = _compute_states(
        initial_state, even_decay * odd_decay, odd_increment.addcmul(odd_decay, even_increment)
    )
    even_states = even_increment.addcmul(even_decay, torch.cat([initial_state, odd_states[:, :-1]], 1))
    return torch.stack([even_states, odd_states], 2).flatten(1, 2)
