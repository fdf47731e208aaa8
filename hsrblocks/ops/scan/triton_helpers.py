"""Device functions shared by the Triton scan kernels: indexing, loads and stores, and state passing between segments.

A program processes one sample, one group, one segment of the sequence and one block of channels. It keeps the states of
those channels in registers, as a (block_size, padded_state_size) tile, and iterates over its segment step by step.
"""

from typing import NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


class KernelConfig(NamedTuple):
    """The compile-time constants on which a kernel is specialized, besides dtypes."""

    block_size: int  # channels per program
    chunk_length: int  # steps per checkpoint
    state_size: int
    padded_state_size: int
    is_length_last: bool
    is_u_shared: bool  # all groups read the same u
    bc_stride: int  # stride of the group axis of B and C
    softplus: bool
    use_int64_offsets: bool  # offsets within a sample overflow int32


class ProgramIndices(NamedTuple):
    """The indices that one program processes, and the sizes of their axes."""

    batch_index: tl.tensor
    group_index: tl.tensor
    segment_index: tl.tensor
    block_index: tl.tensor
    channel_offsets: tl.tensor  # (block_size,)
    state_offsets: tl.tensor  # (padded_state_size,)
    length: tl.tensor
    group_count: tl.tensor
    channel_count: tl.tensor
    segment_count: tl.tensor


@triton.jit
def get_program_indices(
    length: tl.tensor, group_count: tl.tensor, channel_count: tl.tensor, segment_count: tl.tensor, CONFIG: tl.constexpr
) -> ProgramIndices:
    """Unravel the program id over (batch, groups, segments, blocks)."""
    program_id = tl.program_id(0)
    block_count = tl.cdiv(channel_count, CONFIG.block_size)
    block_index = program_id % block_count
    segment_index = program_id // block_count % segment_count
    sequence_index = (program_id // block_count // segment_count).to(tl.int64)
    channel_offsets = block_index * CONFIG.block_size + tl.arange(0, CONFIG.block_size)
    state_offsets = tl.arange(0, CONFIG.padded_state_size)
    return ProgramIndices(
        batch_index=sequence_index // group_count,
        group_index=sequence_index % group_count,
        segment_index=segment_index,
        block_index=block_index,
        channel_offsets=channel_offsets,
        state_offsets=state_offsets,
        length=length,
        group_count=group_count,
        channel_count=channel_count,
        segment_count=segment_count,
    )


@triton.jit
def get_chunk_range(program: ProgramIndices, CONFIG: tl.constexpr) -> tl.tuple:
    """Return the start and the exclusive end of the chunk indices in the program's segment."""
    chunk_count = tl.cdiv(program.length, CONFIG.chunk_length)
    chunks_per_segment = tl.cdiv(chunk_count, program.segment_count)
    start_chunk = program.segment_index * chunks_per_segment
    return start_chunk, tl.minimum(start_chunk + chunks_per_segment, chunk_count)


@triton.jit
def get_position(order_ptr: tl.tensor, step: tl.tensor, program: ProgramIndices) -> tl.tensor:
    """Return the sequence position of `step`. Steps past the end are clamped, so that loads need no step mask."""
    position = tl.minimum(step, program.length - 1)
    if order_ptr is not None:
        position = tl.load(order_ptr + program.group_index * program.length + position).to(position.dtype)
    return position


@triton.jit
def get_sequence_pointers(
    base_ptr: tl.tensor, position: tl.tensor, offsets: tl.tensor, width: tl.tensor, group_stride: tl.tensor,
    program: ProgramIndices, CONFIG: tl.constexpr, IS_SHARED: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """Return pointers to [batch_index, position, group_index, offsets] of a (batch, length, groups, width) tensor.

    With `IS_SHARED`, the tensor has a single group, which all programs read.
    """
    group_index = 0 if IS_SHARED else program.group_index
    group_count = 1 if IS_SHARED else program.group_count
    if CONFIG.use_int64_offsets:
        position = position.to(tl.int64)
    if CONFIG.is_length_last:
        rows = (program.batch_index * group_count + group_index) * width + offsets
        pointers = base_ptr + rows * program.length + position
    else:
        first_row = program.batch_index * program.length * group_count + group_index
        pointers = base_ptr + (first_row * group_stride + offsets) + position * (group_count * group_stride)
    return pointers


@triton.jit
def load_channel_vector(
    base_ptr: tl.tensor, position: tl.tensor, program: ProgramIndices, CONFIG: tl.constexpr,
    IS_SHARED: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """Load one step of u, delta or grad_output, as (block_size,)."""
    offsets = program.channel_offsets
    width = program.channel_count
    pointers = get_sequence_pointers(base_ptr, position, offsets, width, width, program, CONFIG, IS_SHARED)
    return tl.load(pointers, mask=offsets < width, other=0).to(tl.float32)


@triton.jit
def store_channel_vector(
    base_ptr: tl.tensor, step: tl.tensor, position: tl.tensor, value: tl.tensor, program: ProgramIndices,
    CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    offsets = program.channel_offsets
    width = program.channel_count
    pointers = get_sequence_pointers(base_ptr, position, offsets, width, width, program, CONFIG)
    tl.store(pointers, value, mask=(offsets < width) & (step < program.length))


@triton.jit
def load_state_vector(
    base_ptr: tl.tensor, position: tl.tensor, program: ProgramIndices, CONFIG: tl.constexpr
) -> tl.tensor:
    """Load one step of B or C, as (1, padded_state_size)."""
    offsets = program.state_offsets
    pointers = get_sequence_pointers(base_ptr, position, offsets, CONFIG.state_size, CONFIG.bc_stride, program, CONFIG)
    return tl.load(pointers, mask=offsets < CONFIG.state_size, other=0).to(tl.float32)[None, :]


@triton.jit
def store_state_vector(
    base_ptr: tl.tensor, step: tl.tensor, position: tl.tensor, value: tl.tensor, program: ProgramIndices,
    CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    offsets = program.state_offsets
    pointers = get_sequence_pointers(base_ptr, position, offsets, CONFIG.state_size, CONFIG.state_size, program, CONFIG)
    tl.store(pointers, value, mask=(offsets < CONFIG.state_size) & (step < program.length))


@triton.jit
def get_matrix_pointers(
    base_ptr: tl.tensor, matrix_index: tl.tensor, ROW_STRIDE: tl.constexpr, program: ProgramIndices,
    CONFIG: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return the pointers and the mask of the program's tile in a stack of (channels, state) matrices."""
    rows = program.channel_offsets[:, None]
    columns = program.state_offsets[None, :]
    pointers = base_ptr + (matrix_index * program.channel_count + rows) * ROW_STRIDE + columns
    return pointers, (rows < program.channel_count) & (columns < CONFIG.state_size)


@triton.jit
def get_tile_pointers(
    base_ptr: tl.tensor, tile_index: tl.tensor, tile_count: tl.tensor, program: ProgramIndices, CONFIG: tl.constexpr
) -> tl.tensor:
    """Return pointers to one padded tile of the checkpoints or summaries, (batch, groups, tile_count, blocks, tile)."""
    flat_index = (program.batch_index * program.group_count + program.group_index) * tile_count + tile_index
    flat_index = flat_index * tl.cdiv(program.channel_count, CONFIG.block_size) + program.block_index
    rows = flat_index * CONFIG.block_size + tl.arange(0, CONFIG.block_size)[:, None]
    return base_ptr + rows * CONFIG.padded_state_size + program.state_offsets[None, :]


@triton.jit
def load_parameters(
    A_ptr: tl.tensor, D_ptr: tl.tensor, bias_ptr: tl.tensor, program: ProgramIndices, CONFIG: tl.constexpr
) -> tl.tuple:
    """Load A * log2(e), for use with exp2, D and the bias."""
    A_pointers, A_mask = get_matrix_pointers(A_ptr, program.group_index, CONFIG.state_size, program, CONFIG)
    offsets = program.group_index * program.channel_count + program.channel_offsets
    channel_mask = program.channel_offsets < program.channel_count
    scaled_A = tl.load(A_pointers, mask=A_mask, other=0).to(tl.float32) * LOG2_E
    D = tl.load(D_ptr + offsets, mask=channel_mask, other=0).to(tl.float32)
    bias = tl.load(bias_ptr + offsets, mask=channel_mask, other=0).to(tl.float32)
    return scaled_A, D, bias


@triton.jit
def compute_dt(biased_delta: tl.tensor, is_valid_step: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Return the step size. It is zero past the end of the sequence, which leaves the state unchanged."""
    dt = biased_delta
    if CONFIG.softplus:
        # softplus(x) = max(x, 0) + log(1 + e), with e = exp(-|x|). The series of log(1 + e) = 2 artanh(e / (2 + e))
        # keeps the relative precision of small step sizes.
        exponential = tl.exp2(-tl.abs(biased_delta) * LOG2_E)
        ratio = exponential / (2 + exponential)
        square = ratio * ratio
        series = 2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7 + square * (2 / 9 + square * (2 / 11)))))
        dt = tl.maximum(biased_delta, 0) + ratio * series
    return tl.where(is_valid_step, dt, 0)


@triton.jit
def load_chunk(
    u_ptr: tl.tensor, delta_ptr: tl.tensor, B_ptr: tl.tensor, C_ptr: tl.tensor, order_ptr: tl.tensor,
    grad_output_ptr: tl.tensor, chunk_index: tl.tensor, program: ProgramIndices, CONFIG: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Load (position, u, delta, B, C, grad_output) for every step of a chunk at once, so that the latencies overlap."""
    CHUNK_LENGTH: tl.constexpr = CONFIG.chunk_length
    positions: tl.tuple = ()
    for t in tl.static_range(CHUNK_LENGTH):
        positions += (get_position(order_ptr, chunk_index * CHUNK_LENGTH + t, program),)
    chunk: tl.tuple = ()
    for t in tl.static_range(CHUNK_LENGTH):
        position = positions[t]
        u = load_channel_vector(u_ptr, position, program, CONFIG, CONFIG.is_u_shared)
        delta = load_channel_vector(delta_ptr, position, program, CONFIG)
        if grad_output_ptr is None:
            grad_output = u  # unused placeholder
        else:
            is_valid_step = chunk_index * CHUNK_LENGTH + t < program.length
            grad_output = tl.where(is_valid_step, load_channel_vector(grad_output_ptr, position, program, CONFIG), 0)
        B = load_state_vector(B_ptr, position, program, CONFIG)
        C = load_state_vector(C_ptr, position, program, CONFIG)
        chunk += ((position, u, delta, B, C, grad_output),)
    return chunk


@triton.jit
def apply_summaries(
    state: tl.tensor, summaries_ptr: tl.tensor, summary_count: tl.tensor, program: ProgramIndices, CONFIG: tl.constexpr
) -> tl.tensor:
    """Advance `state` through the first `summary_count` segment summaries, each a decay tile and an increment tile."""
    UNROLL_FACTOR: tl.constexpr = 4  # keeps several loads in flight
    tile_count = 2 * program.segment_count
    first_index = tl.zeros_like(summary_count)
    while first_index < summary_count:  # the interpreter of Triton 3.6 cannot run `range` with recent NumPy versions
        for offset in tl.static_range(UNROLL_FACTOR):
            index = first_index + offset
            decay_pointers = get_tile_pointers(summaries_ptr, 2 * index, tile_count, program, CONFIG)
            decay = tl.load(decay_pointers, mask=index < summary_count, other=1)
            increment_pointers = get_tile_pointers(summaries_ptr, 2 * index + 1, tile_count, program, CONFIG)
            increment = tl.load(increment_pointers, mask=index < summary_count, other=0)
            state = decay * state + increment
        first_index += UNROLL_FACTOR
    return state
