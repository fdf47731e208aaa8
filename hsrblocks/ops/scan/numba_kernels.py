"""numba kernels of the selective scan.

A task processes one sample, one group and one partition of the channels. It copies the operands into 16x16 tiles,
whichever of their axes is contiguous: a chunk of 16 steps by a block of 16 channels, or by a block of 16 state
elements. The recurrence runs on one block of channels at a time, with one channel in each SIMD lane.

As in the Mamba paper, `t` indexes steps (within a chunk) and `n` indexes state elements. `scaled_A` is A * log2(e), so
that the decay is exp2(dt * scaled_A). Workspaces are zero-initialized.
"""

import math

from numba import types

from hsrblocks.ops.simd.functions import LOG2_E, exp2, sigmoid, softplus
from hsrblocks.ops.simd.jit import (
    Array,
    allocate_workspace,
    contiguous_array,
    inline,
    kernel,
    parallel_for,
    strided_array,
    subroutine,
    task,
)
from hsrblocks.ops.simd.vectors import (
    LANES,
    fma,
    load,
    load_masked,
    prefetch,
    splat,
    store,
    store_masked,
    sum_rows,
    transpose_tile,
)

LN_2 = math.log(2)
FLOAT32_BYTES = 4
MIN_PREFETCH_LENGTH = 512  # shorter sequences stay in the cache

# Indices along the first axis of `channel_tiles`, the backward workspace of one block of channels.
U, BIASED_DELTA, DT, GRAD_OUTPUT, GRAD_U, GRAD_DELTA, GRAD_B_TERMS, GRAD_C_TERMS = range(8)
# Indices into the backward workspaces `bc_tiles`, `state_grads` and `channel_grads`.
B_TILE, C_TILE, GRAD_B_TILE, GRAD_C_TILE = range(4)
GRAD_STATE, GRAD_A = range(2)
GRAD_D, GRAD_BIAS = range(2)

OPERAND_TYPES = (
    strided_array(4),  # u
    strided_array(4),  # delta
    contiguous_array(3),  # A
    strided_array(4),  # B
    strided_array(4),  # C
    contiguous_array(2),  # D
    contiguous_array(2),  # bias
    contiguous_array(2, types.int64),  # order
)
# output, last_state, checkpoints
OUTPUT_TYPES = (strided_array(4), contiguous_array(4), contiguous_array(5))
# checkpoints, grad_output, grad_last_state
BACKWARD_INPUT_TYPES = (contiguous_array(5), strided_array(4), contiguous_array(4))
# grad_u, grad_delta, grad_B, grad_C, grad_parameters
GRADIENT_TYPES = (strided_array(4), strided_array(4), strided_array(5), strided_array(5), contiguous_array(4))

ChunkOrigin = tuple[int, int, int]  # batch_index, first_step, group_index


@inline
def count_blocks(size: int) -> int:
    return (size + LANES - 1) // LANES


@inline
def get_task_partition(task_index: int, u: Array, partition_count: int) -> tuple[int, int, int, int, int]:
    """Return a task's batch, group and partition indices, its first block of channels and its block count."""
    _, _, group_count, channel_count = u.shape
    total_block_count = count_blocks(channel_count)
    partition_index = task_index % partition_count
    sequence_index = task_index // partition_count
    first_block = partition_index * total_block_count // partition_count
    block_count = (partition_index + 1) * total_block_count // partition_count - first_block
    return sequence_index // group_count, sequence_index % group_count, partition_index, first_block, block_count


@subroutine
def gather_tile(source: Array, order: Array, origin: ChunkOrigin, block_index: int, tile: Array) -> None:
    """Copy one chunk and one block of `source` (batch, length, groups, width) into `tile` (steps, lanes)."""
    batch_index, first_step, group_index = origin
    _, length, _, width = source.shape
    first_column = block_index * LANES
    step_count = min(length - first_step, LANES)
    lane_count = min(width - first_column, LANES)
    if source.strides[-1] == FLOAT32_BYTES or width == 1:
        for t in range(step_count):
            position = order[group_index, first_step + t] if order.size else first_step + t
            store(tile, (t,), load_masked(source, (batch_index, position, group_index, first_column), lane_count))
    else:
        for lane in range(LANES):
            index = (batch_index, first_step, group_index, first_column + lane)
            store(tile, (lane,), load_masked(source, index, step_count if lane < lane_count else 0))
        transpose_tile(tile, (0,))


@subroutine
def scatter_tile(target: Array, order: Array, origin: ChunkOrigin, block_index: int, tile: Array) -> None:
    """Copy `tile` into `target`, as the inverse of `gather_tile`. May overwrite `tile`."""
    batch_index, first_step, group_index = origin
    _, length, _, width = target.shape
    first_column = block_index * LANES
    step_count = min(length - first_step, LANES)
    lane_count = min(width - first_column, LANES)
    if target.strides[-1] == FLOAT32_BYTES or width == 1:
        for t in range(step_count):
            position = order[group_index, first_step + t] if order.size else first_step + t
            store_masked(target, (batch_index, position, group_index, first_column), load(tile, (t,)), lane_count)
    else:
        transpose_tile(tile, (0,))
        for lane in range(lane_count):
            index = (batch_index, first_step, group_index, first_column + lane)
            store_masked(target, index, load(tile, (lane,)), step_count)


@subroutine
def prefetch_tiles(arrays: tuple, order: Array, origin: ChunkOrigin, block_index: int) -> None:
    """Prefetch one tile of each array. The hardware prefetcher cannot predict the accesses of a scan order."""
    batch_index, first_step, group_index = origin
    _, length = order.shape
    if length >= MIN_PREFETCH_LENGTH:
        for step in range(max(first_step, 0), min(first_step + LANES, length)):
            for array in arrays:
                prefetch(array, (batch_index, order[group_index, step], group_index, block_index * LANES))


@subroutine
def pack_channels(matrix: Array, first_block: int, scale: float, packed: Array) -> None:
    """Copy `matrix` (channels, state) times `scale` into `packed` (blocks, state, lanes), from `first_block` on."""
    channel_count, state_size = matrix.shape
    first_channel = first_block * LANES
    for channel in range(min(len(packed) * LANES, channel_count - first_channel)):
        for n in range(state_size):
            packed[channel // LANES, n, channel % LANES] = matrix[first_channel + channel, n] * scale


@subroutine
def unpack_channels(matrix: Array, first_block: int, packed: Array) -> None:
    """Copy `packed` into `matrix`, as the inverse of `pack_channels`."""
    channel_count, state_size = matrix.shape
    first_channel = first_block * LANES
    for channel in range(min(len(packed) * LANES, channel_count - first_channel)):
        for n in range(state_size):
            matrix[first_channel + channel, n] = packed[channel // LANES, n, channel % LANES]


@inline
def compute_dt(delta: Array, bias: Array, group_index: int, block_index: int, use_softplus: bool, dt: Array) -> None:
    """Add `bias` to the tile `delta` in place, and write the step sizes to the tile `dt`."""
    block_bias = load_masked(bias, (group_index, block_index * LANES), bias.shape[1] - block_index * LANES)
    for t in range(LANES):
        biased_delta = load(delta, (t,)) + block_bias
        store(delta, (t,), biased_delta)
        store(dt, (t,), softplus(biased_delta) if use_softplus else biased_delta)


@task
def _run_forward_task(
    task_index: int, operands: tuple, use_softplus: bool, partition_count: int, outputs: tuple
) -> None:
    u, delta, A, B, C, D, bias, order = operands
    output, last_state, checkpoints = outputs
    batch_index, group_index, _, first_block, block_count = get_task_partition(task_index, u, partition_count)
    length = u.shape[1]
    state_block_count = count_blocks(A.shape[2])
    padded_state_size = state_block_count * LANES

    scaled_A = allocate_workspace((block_count, padded_state_size, LANES))
    state = allocate_workspace((block_count, padded_state_size, LANES))
    bc_tiles = allocate_workspace((2, state_block_count, LANES, LANES))
    B_tiles = bc_tiles[B_TILE]
    C_tiles = bc_tiles[C_TILE]
    channel_tiles = allocate_workspace((3, LANES, LANES))
    u_tile = channel_tiles[0]
    dt_tile = channel_tiles[1]
    output_tile = channel_tiles[2]
    pack_channels(A[group_index], first_block, LOG2_E, scaled_A)

    for first_step in range(0, length, LANES):
        origin = (batch_index, first_step, group_index)
        next_origin = (batch_index, first_step + LANES, group_index)
        for state_block in range(state_block_count):
            gather_tile(B, order, origin, state_block, B_tiles[state_block])
            gather_tile(C, order, origin, state_block, C_tiles[state_block])
            prefetch_tiles((B, C), order, next_origin, state_block)
        for local_block in range(block_count):
            block_index = first_block + local_block
            if checkpoints.size:
                for n in range(padded_state_size):
                    checkpoint_index = (batch_index, group_index, first_step // LANES, block_index, n * LANES)
                    store(checkpoints, checkpoint_index, load(state, (local_block, n)))
            gather_tile(u, order, origin, block_index, u_tile)
            gather_tile(delta, order, origin, block_index, dt_tile)
            prefetch_tiles((u, delta, output), order, next_origin, block_index)
            compute_dt(dt_tile, bias, group_index, block_index, use_softplus, dt_tile)
            block_D = load_masked(D, (group_index, block_index * LANES), D.shape[1] - block_index * LANES)
            for t in range(min(LANES, length - first_step)):
                u_t = load(u_tile, (t,))
                dt = load(dt_tile, (t,))
                delta_u = dt * u_t
                output_t = block_D * u_t
                for state_block in range(state_block_count):
                    for offset in range(LANES):
                        n = state_block * LANES + offset
                        decay = exp2(dt * load(scaled_A, (local_block, n)))
                        state_n = fma(decay, load(state, (local_block, n)), delta_u * B_tiles[state_block, t, offset])
                        store(state, (local_block, n), state_n)
                        output_t = fma(state_n, C_tiles[state_block, t, offset], output_t)
                store(output_tile, (t,), output_t)
            scatter_tile(output, order, origin, block_index, output_tile)
    unpack_channels(last_state[batch_index, group_index], first_block, state)


@kernel(OPERAND_TYPES, types.boolean, types.int64, OUTPUT_TYPES)
def scan_forward_kernel(thread_context: Array, task_count: int, arguments: tuple) -> None:
    parallel_for(thread_context, task_count, _run_forward_task, arguments)


@subroutine
def _recompute_states(
    step_count: int, channel_tiles: Array, scaled_A: Array, B_tile: Array, states: Array, decays: Array
) -> None:
    """Starting from the checkpoint in `states[0]`, write the state after step t to `states[t + 1]`."""
    for t in range(step_count):
        dt = load(channel_tiles, (DT, t))
        delta_u = dt * load(channel_tiles, (U, t))
        for n in range(LANES):
            decay = exp2(dt * load(scaled_A, (n,)))
            store(decays, (t, n), decay)
            store(states, (t + 1, n), fma(decay, load(states, (t, n)), delta_u * B_tile[t, n]))


@subroutine
def _backpropagate_chunk(
    step_count: int, channel_tiles: Array, scaled_A: Array, bc_tiles: Array, states: Array, decays: Array,
    state_grads: Array,
) -> None:  # fmt: skip
    """Accumulate the contribution of one block of state elements to every gradient, from the last step to the first."""
    for t in range(step_count - 1, -1, -1):
        u_t = load(channel_tiles, (U, t))
        dt = load(channel_tiles, (DT, t))
        grad_output_t = load(channel_tiles, (GRAD_OUTPUT, t))
        delta_u = dt * u_t
        grad_delta_u = splat(0.0)
        scaled_grad_dt = splat(0.0)  # the gradient of dt through the decay, times log2(e)
        for n in range(LANES):
            grad_state = fma(grad_output_t, bc_tiles[C_TILE, t, n], load(state_grads, (GRAD_STATE, n)))
            grad_delta_u = fma(grad_state, bc_tiles[B_TILE, t, n], grad_delta_u)
            store(channel_tiles, (GRAD_B_TERMS, n), grad_state * delta_u)
            store(channel_tiles, (GRAD_C_TERMS, n), grad_output_t * load(states, (t + 1, n)))
            grad_previous_state = grad_state * load(decays, (t, n))
            store(state_grads, (GRAD_STATE, n), grad_previous_state)
            grad_exponent = grad_previous_state * load(states, (t, n))
            store(state_grads, (GRAD_A, n), fma(grad_exponent, dt, load(state_grads, (GRAD_A, n))))
            scaled_grad_dt = fma(grad_exponent, load(scaled_A, (n,)), scaled_grad_dt)
        store(bc_tiles, (GRAD_B_TILE, t), load(bc_tiles, (GRAD_B_TILE, t)) + sum_rows(channel_tiles, (GRAD_B_TERMS,)))
        store(bc_tiles, (GRAD_C_TILE, t), load(bc_tiles, (GRAD_C_TILE, t)) + sum_rows(channel_tiles, (GRAD_C_TERMS,)))
        store(channel_tiles, (GRAD_U, t), fma(grad_delta_u, dt, load(channel_tiles, (GRAD_U, t))))
        grad_dt = fma(scaled_grad_dt, LN_2, load(channel_tiles, (GRAD_DELTA, t)))
        store(channel_tiles, (GRAD_DELTA, t), fma(grad_delta_u, u_t, grad_dt))


@task
def _run_backward_task(
    task_index: int, operands: tuple, use_softplus: bool, partition_count: int, backward_inputs: tuple, gradients: tuple
) -> None:
    u, delta, A, B, C, D, bias, order = operands
    checkpoints, grad_output, grad_last_state = backward_inputs
    grad_u, grad_delta, grad_B, grad_C, grad_parameters = gradients
    batch_index, group_index, partition, first_block, block_count = get_task_partition(task_index, u, partition_count)
    length = u.shape[1]
    state_size = A.shape[2]
    state_block_count = count_blocks(state_size)

    scaled_A = allocate_workspace((block_count, state_block_count * LANES, LANES))
    state_grads = allocate_workspace((block_count, state_block_count, 2, LANES, LANES))
    channel_grads = allocate_workspace((block_count, 2, LANES))
    bc_tiles = allocate_workspace((state_block_count, 4, LANES, LANES))
    channel_tiles = allocate_workspace((8, LANES, LANES))
    states = allocate_workspace((LANES + 1, LANES, LANES))
    decays = allocate_workspace((LANES, LANES, LANES))
    pack_channels(A[group_index], first_block, LOG2_E, scaled_A)
    if grad_last_state.size:
        for state_block in range(state_block_count):
            columns = grad_last_state[batch_index, group_index, :, state_block * LANES : (state_block + 1) * LANES]
            pack_channels(columns, first_block, 1.0, state_grads[:, state_block, GRAD_STATE])

    for chunk_index in range(count_blocks(length) - 1, -1, -1):
        origin = (batch_index, chunk_index * LANES, group_index)
        next_origin = (batch_index, (chunk_index - 1) * LANES, group_index)
        step_count = min(LANES, length - chunk_index * LANES)
        for state_block in range(state_block_count):
            gather_tile(B, order, origin, state_block, bc_tiles[state_block, B_TILE])
            gather_tile(C, order, origin, state_block, bc_tiles[state_block, C_TILE])
            prefetch_tiles((B, C, grad_B[partition], grad_C[partition]), order, next_origin, state_block)
            for t in range(LANES):
                store(bc_tiles, (state_block, GRAD_B_TILE, t), splat(0.0))
                store(bc_tiles, (state_block, GRAD_C_TILE, t), splat(0.0))
        for local_block in range(block_count):
            block_index = first_block + local_block
            gather_tile(u, order, origin, block_index, channel_tiles[U])
            gather_tile(delta, order, origin, block_index, channel_tiles[BIASED_DELTA])
            gather_tile(grad_output, order, origin, block_index, channel_tiles[GRAD_OUTPUT])
            prefetch_tiles((u, delta, grad_output, grad_u, grad_delta), order, next_origin, block_index)
            compute_dt(channel_tiles[BIASED_DELTA], bias, group_index, block_index, use_softplus, channel_tiles[DT])
            block_D = load_masked(D, (group_index, block_index * LANES), D.shape[1] - block_index * LANES)
            for t in range(LANES):
                store(channel_tiles, (GRAD_U, t), load(channel_tiles, (GRAD_OUTPUT, t)) * block_D)
                store(channel_tiles, (GRAD_DELTA, t), splat(0.0))
            for state_block in range(state_block_count):
                first_n = state_block * LANES
                for n in range(LANES):
                    checkpoint_index = (batch_index, group_index, chunk_index, block_index, (first_n + n) * LANES)
                    store(states, (0, n), load(checkpoints, checkpoint_index))
                block_A = scaled_A[local_block, first_n:]
                block_grads = state_grads[local_block, state_block]
                block_bc = bc_tiles[state_block]
                _recompute_states(step_count, channel_tiles, block_A, block_bc[B_TILE], states, decays)
                _backpropagate_chunk(step_count, channel_tiles, block_A, block_bc, states, decays, block_grads)
            grad_D = splat(0.0)
            grad_bias = splat(0.0)
            for t in range(step_count):
                if use_softplus:
                    softplus_derivative = sigmoid(load(channel_tiles, (BIASED_DELTA, t)))
                    store(channel_tiles, (GRAD_DELTA, t), load(channel_tiles, (GRAD_DELTA, t)) * softplus_derivative)
                grad_D = fma(load(channel_tiles, (GRAD_OUTPUT, t)), load(channel_tiles, (U, t)), grad_D)
                grad_bias += load(channel_tiles, (GRAD_DELTA, t))
            store(channel_grads, (local_block, GRAD_D), load(channel_grads, (local_block, GRAD_D)) + grad_D)
            store(channel_grads, (local_block, GRAD_BIAS), load(channel_grads, (local_block, GRAD_BIAS)) + grad_bias)
            scatter_tile(grad_u, order, origin, block_index, channel_tiles[GRAD_U])
            scatter_tile(grad_delta, order, origin, block_index, channel_tiles[GRAD_DELTA])
        for state_block in range(state_block_count):
            scatter_tile(grad_B[partition], order, origin, state_block, bc_tiles[state_block, GRAD_B_TILE])
            scatter_tile(grad_C[partition], order, origin, state_block, bc_tiles[state_block, GRAD_C_TILE])

    group_grads = grad_parameters[batch_index, group_index]
    for state_block in range(state_block_count):
        grad_A = group_grads[:, state_block * LANES : min((state_block + 1) * LANES, state_size)]
        unpack_channels(grad_A, first_block, state_grads[:, state_block, GRAD_A])
    unpack_channels(group_grads[:, state_size:], first_block, channel_grads)


@kernel(OPERAND_TYPES, types.boolean, types.int64, BACKWARD_INPUT_TYPES, GRADIENT_TYPES)
def scan_backward_kernel(thread_context: Array, task_count: int, arguments: tuple) -> None:
    parallel_for(thread_context, task_count, _run_backward_task, arguments)
