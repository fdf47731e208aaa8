"""Triton kernels of the selective scan.

The segments of a sequence run in parallel. `scan_summary_kernel` first reduces each segment to an affine map of the
state, from which the forward and backward kernels compute the initial state, or state gradient, of their segment.

Reductions across programs are written as partial sums rather than with atomic additions, so results are deterministic.
"""

import triton
import triton.language as tl

from hsrblocks.ops.scan.triton_helpers import (
    LOG2_E,
    apply_summaries,
    compute_dt,
    get_chunk_range,
    get_matrix_pointers,
    get_program_indices,
    get_tile_pointers,
    load_chunk,
    load_parameters,
    store_channel_vector,
    store_state_vector,
)

# The kernels are not specialized on sizes, so that one compiled kernel serves a whole network.
SIZE_ARGUMENTS = ["length", "group_count", "channel_count", "segment_count"]


@triton.jit(do_not_specialize=SIZE_ARGUMENTS)
def scan_summary_kernel(
    u_ptr: tl.tensor, delta_ptr: tl.tensor, A_ptr: tl.tensor, B_ptr: tl.tensor, C_ptr: tl.tensor, D_ptr: tl.tensor,
    bias_ptr: tl.tensor, order_ptr: tl.tensor,
    grad_output_ptr: tl.tensor, summaries_ptr: tl.tensor,
    length: tl.tensor, group_count: tl.tensor, channel_count: tl.tensor, segment_count: tl.tensor, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    """Write the decay and the increment that each segment applies to the state.

    If `grad_output_ptr` is not None, write those that it applies to the gradient of the state instead.
    """
    CHUNK_LENGTH: tl.constexpr = CONFIG.chunk_length
    program = get_program_indices(length, group_count, channel_count, segment_count, CONFIG)
    scaled_A, _D, bias = load_parameters(A_ptr, D_ptr, bias_ptr, program, CONFIG)
    increment = tl.zeros_like(scaled_A)
    cumulative_delta = tl.zeros_like(bias)

    chunk_index, end_chunk = get_chunk_range(program, CONFIG)
    while chunk_index < end_chunk:
        chunk = load_chunk(u_ptr, delta_ptr, B_ptr, C_ptr, order_ptr, grad_output_ptr, chunk_index, program, CONFIG)
        for t in tl.static_range(CHUNK_LENGTH):
            _position, u, delta, B, C, grad_output = chunk[t]
            dt = compute_dt(delta + bias, chunk_index * CHUNK_LENGTH + t < length, CONFIG)
            cumulative_delta += dt
            if grad_output_ptr is None:
                increment = tl.exp2(dt[:, None] * scaled_A) * increment + (dt * u)[:, None] * B
            else:
                increment += tl.exp2(cumulative_delta[:, None] * scaled_A) * grad_output[:, None] * C
        chunk_index += 1

    summary_index = program.segment_index
    if grad_output_ptr is not None:
        summary_index = segment_count - 1 - summary_index  # the gradient passes through the segments in reverse
    decay_pointers = get_tile_pointers(summaries_ptr, 2 * summary_index, 2 * segment_count, program, CONFIG)
    tl.store(decay_pointers, tl.exp2(cumulative_delta[:, None] * scaled_A))
    increment_pointers = get_tile_pointers(summaries_ptr, 2 * summary_index + 1, 2 * segment_count, program, CONFIG)
    tl.store(increment_pointers, increment)


@triton.jit(do_not_specialize=SIZE_ARGUMENTS)
def scan_forward_kernel(
    u_ptr: tl.tensor, delta_ptr: tl.tensor, A_ptr: tl.tensor, B_ptr: tl.tensor, C_ptr: tl.tensor, D_ptr: tl.tensor,
    bias_ptr: tl.tensor, order_ptr: tl.tensor,
    summaries_ptr: tl.tensor, output_ptr: tl.tensor, last_state_ptr: tl.tensor, checkpoints_ptr: tl.tensor,
    length: tl.tensor, group_count: tl.tensor, channel_count: tl.tensor, segment_count: tl.tensor, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    """Write the output, the last state and, unless `checkpoints_ptr` is None, the state before each chunk."""
    CHUNK_LENGTH: tl.constexpr = CONFIG.chunk_length
    program = get_program_indices(length, group_count, channel_count, segment_count, CONFIG)
    scaled_A, D, bias = load_parameters(A_ptr, D_ptr, bias_ptr, program, CONFIG)
    state = apply_summaries(tl.zeros_like(scaled_A), summaries_ptr, program.segment_index, program, CONFIG)

    chunk_index, end_chunk = get_chunk_range(program, CONFIG)
    while chunk_index < end_chunk:
        if checkpoints_ptr is not None:
            chunk_count = tl.cdiv(length, CHUNK_LENGTH)
            tl.store(get_tile_pointers(checkpoints_ptr, chunk_index, chunk_count, program, CONFIG), state)
        chunk = load_chunk(u_ptr, delta_ptr, B_ptr, C_ptr, order_ptr, None, chunk_index, program, CONFIG)
        for t in tl.static_range(CHUNK_LENGTH):
            step = chunk_index * CHUNK_LENGTH + t
            position, u, delta, B, C, _grad_output = chunk[t]
            dt = compute_dt(delta + bias, step < length, CONFIG)
            state = tl.exp2(dt[:, None] * scaled_A) * state + (dt * u)[:, None] * B
            store_channel_vector(output_ptr, step, position, tl.sum(state * C, 1) + D * u, program, CONFIG)
        chunk_index += 1

    if program.segment_index == segment_count - 1:
        sequence_index = program.batch_index * group_count + program.group_index
        pointers, mask = get_matrix_pointers(last_state_ptr, sequence_index, CONFIG.state_size, program, CONFIG)
        tl.store(pointers, state, mask=mask)


@triton.jit(do_not_specialize=SIZE_ARGUMENTS)
def scan_backward_kernel(
    u_ptr: tl.tensor, delta_ptr: tl.tensor, A_ptr: tl.tensor, B_ptr: tl.tensor, C_ptr: tl.tensor, D_ptr: tl.tensor,
    bias_ptr: tl.tensor, order_ptr: tl.tensor,
    summaries_ptr: tl.tensor, checkpoints_ptr: tl.tensor, grad_output_ptr: tl.tensor, grad_last_state_ptr: tl.tensor,
    grad_u_ptr: tl.tensor, grad_delta_ptr: tl.tensor, grad_B_ptr: tl.tensor, grad_C_ptr: tl.tensor,
    grad_parameters_ptr: tl.tensor,
    length: tl.tensor, group_count: tl.tensor, channel_count: tl.tensor, segment_count: tl.tensor, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradients of all operands, recomputing the states of each chunk in registers from its checkpoint."""
    CHUNK_LENGTH: tl.constexpr = CONFIG.chunk_length
    program = get_program_indices(length, group_count, channel_count, segment_count, CONFIG)
    scaled_A, D, bias = load_parameters(A_ptr, D_ptr, bias_ptr, program, CONFIG)
    grad_state = tl.zeros_like(scaled_A)
    grad_A = tl.zeros_like(scaled_A)
    grad_D = tl.zeros_like(D)
    grad_bias = tl.zeros_like(bias)
    if grad_last_state_ptr is not None:
        sequence_index = program.batch_index * group_count + program.group_index
        pointers, mask = get_matrix_pointers(grad_last_state_ptr, sequence_index, CONFIG.state_size, program, CONFIG)
        grad_state = tl.load(pointers, mask=mask, other=0)
    grad_state = apply_summaries(grad_state, summaries_ptr, segment_count - 1 - program.segment_index, program, CONFIG)

    # Each block of channels writes its own partial sums of grad_B and grad_C.
    sequence_count = tl.num_programs(0) // tl.cdiv(channel_count, CONFIG.block_size) // segment_count
    partial_sum_offset = program.block_index.to(tl.int64) * sequence_count * length * CONFIG.state_size
    grad_B_ptr += partial_sum_offset
    grad_C_ptr += partial_sum_offset

    start_chunk, chunk_index = get_chunk_range(program, CONFIG)
    while chunk_index > start_chunk:
        chunk_index -= 1
        state = tl.load(get_tile_pointers(checkpoints_ptr, chunk_index, tl.cdiv(length, CHUNK_LENGTH), program, CONFIG))
        chunk = load_chunk(u_ptr, delta_ptr, B_ptr, C_ptr, order_ptr, grad_output_ptr, chunk_index, program, CONFIG)
        recomputed: tl.tuple = ()
        for t in tl.static_range(CHUNK_LENGTH):
            position, u, delta, B, C, grad_output = chunk[t]
            dt = compute_dt(delta + bias, chunk_index * CHUNK_LENGTH + t < length, CONFIG)
            decay = tl.exp2(dt[:, None] * scaled_A)
            recomputed += ((dt, decay, state),)
            state = decay * state + (dt * u)[:, None] * B
        for t in tl.static_range(CHUNK_LENGTH - 1, -1, -1):
            step = chunk_index * CHUNK_LENGTH + t
            position, u, delta, B, C, grad_output = chunk[t]
            dt, decay, previous_state = recomputed[t]
            grad_state += grad_output[:, None] * C
            store_state_vector(grad_B_ptr, step, position, tl.sum(grad_state * (dt * u)[:, None], 0), program, CONFIG)
            store_state_vector(grad_C_ptr, step, position, tl.sum(state * grad_output[:, None], 0), program, CONFIG)
            grad_delta_u = tl.sum(grad_state * B, 1)
            grad_state *= decay
            grad_exponent = grad_state * previous_state
            grad_A += grad_exponent * dt[:, None]
            is_valid_step = step < length
            grad_dt = tl.sum(grad_exponent * scaled_A, 1) * (1 / LOG2_E) + grad_delta_u * u
            grad_delta = tl.where(is_valid_step, grad_dt, 0)
            if CONFIG.softplus:
                grad_delta /= 1 + tl.exp2(-(delta + bias) * LOG2_E)  # the derivative of softplus is the sigmoid
            store_channel_vector(grad_u_ptr, step, position, grad_delta_u * dt + grad_output * D, program, CONFIG)
            store_channel_vector(grad_delta_ptr, step, position, grad_delta, program, CONFIG)
            grad_D += grad_output * u
            grad_bias += grad_delta
            state = previous_state

    # Each sample and segment writes its own partial sums. A row of grad_parameters is [*grad_A, grad_D, grad_bias].
    ROW_STRIDE: tl.constexpr = CONFIG.state_size + 2
    matrix_index = (program.batch_index * segment_count + program.segment_index) * group_count + program.group_index
    pointers, mask = get_matrix_pointers(grad_parameters_ptr, matrix_index, ROW_STRIDE, program, CONFIG)
    tl.store(pointers, grad_A, mask=mask)
    rows = matrix_index * channel_count + program.channel_offsets
    grad_D_pointers = grad_parameters_ptr + rows * ROW_STRIDE + CONFIG.state_size
    channel_mask = program.channel_offsets < channel_count
    tl.store(grad_D_pointers, grad_D, mask=channel_mask)
    tl.store(grad_D_pointers + 1, grad_bias, mask=channel_mask)
