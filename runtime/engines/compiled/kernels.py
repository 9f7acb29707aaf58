"""`FoldedNetwork.forward` as one Numba kernel, which releases the GIL and works in row blocks.

`packing` describes `parameters` and `plan`. `scratch` is an int32 buffer that every step may
overwrite, and that is also viewed as float32. `job` has the layout of a mailbox, and describes the
arguments of `forward` and each thread's memory.

The caller, thread 0, may share a batch with the spin worker, thread 1. They split its rows. Up to
`FEW_ROW_COUNT` rows, the time goes into reading the weights, so they split a large layer's columns.
"""

import numpy as np
from numba import float32, int8, int32, int64, optional

from . import packing, row_kernels
from .jit import (
    compile_kernel,
    expand_kernel,
    inline_kernel,
    make_readonly_array_type,
    outline_kernel,
    view_kernel,
)
from .link_kernels import apply_link_network
from .mailbox import (
    FIRST_SLOT,
    NO_TASK,
    SLOT_SIZE,
    claim_task,
    complete_task,
    post_task,
    read_matrix,
    read_vector,
    reclaim_task,
    write_array,
)
from .matmul import find_split_column, get_address, multiply_block
from .packing import BIAS_OFFSET, COLUMN_COUNT, INPUT_COUNT
from .row_kernels import LABELS, PROBABILITIES

Array = np.ndarray

NO_INVALID_ROW = -1
LOW_MARGIN = -1  # replaces a label that int8 quantization may have changed
BLOCK_ROW_COUNT = 96  # the maximum of rows in a block
FEW_ROW_COUNT = 6  # one tile, half of which takes about as long as all of it
_MAX_BLOCK_VALUE_COUNT = 2**18  # dense input values in a block, so wide rows form smaller blocks
_PADDING_ROW_COUNT = 5  # a tile may write this many rows past the end of a block
# Scratch words per row: the indices and values of 80 inputs for `matmul`, and three more.
_SCRATCH_WORDS_PER_ROW = 2 * 80 + 3
_SERVE = -1  # the `mode` in which the spin worker calls `forward`
_ROWS_TASK = 2**30  # the second half of the rows; any other task is the index of a layer in `plan`
_MAX_TASK_COUNT = 4000  # per start of the worker, which Python joins before it exits

# The slots of `job`. _BUFFERS and _SCRATCH have one for each thread. The first `BLOCK_ROW_COUNT`
# words of a thread's _SCRATCH are reserved for `inverse_stds`.
_PARAMETERS, _PLAN, _VECTORS, _DENSE, _INDPTR, _INDICES, _DATA, _LINKS, _SCORES, _LABELS = range(
    FIRST_SLOT, FIRST_SLOT + 10
)
_BUFFERS = _LABELS + 1
_SCRATCH = _BUFFERS + 2
_SCALARS = _SCRATCH + 2
_RESULT = _SCALARS + 1  # its first element is the result of `_run_rows` for thread 1
MAILBOX_SHAPE = (_RESULT + 1, SLOT_SIZE)
# The elements of job[_SCALARS].
_MODE = 0
_BLOCK_SIZE = 1
_SPLIT_ROW = 2  # the first row of thread 1
_SPLITS_COLUMNS = 3


@view_kernel
def _get_buffer(job: Array, thread_index: int, layer_index: int) -> Array:
    """Return the block that receives a layer's output, shape (block_size + padding, row_stride).

    The first layer keeps buffer 0, for its extra columns. Later layers alternate between 1 and 2.
    """
    buffers = read_matrix(job[_BUFFERS + thread_index], np.float32)
    size = len(buffers) // 3
    start = size * (0 if layer_index == 1 else 1 + layer_index % 2)
    return buffers[start : start + size]


@expand_kernel
def _multiply_half(job: Array, layer_index: int, thread_index: int) -> None:
    """Compute one thread's half of a layer's columns, for a batch of one block."""
    layer = read_matrix(job[_PLAN], np.int64)[layer_index]
    dense = read_matrix(job[_DENSE], np.float32)
    input_count = dense.shape[1] if layer_index == 1 else layer[INPUT_COUNT]
    split_column = find_split_column(layer, input_count)
    multiply_block(
        read_vector(job[_PARAMETERS], np.float32),
        layer,
        dense if layer_index == 1 else _get_buffer(job, 0, layer_index - 1),
        len(dense),
        input_count,
        (split_column, layer[COLUMN_COUNT]) if thread_index else (np.int64(0), split_column),
        _get_buffer(job, 0, layer_index),
        read_vector(job[_SCRATCH + thread_index], np.int32)[BLOCK_ROW_COUNT:],
        np.bool_(False),
    )


@inline_kernel
def _complete_first_layer(
    job: Array, start: int, row_count: int, first_product: Array, scratch: Array
) -> int:
    """Validate a block's rows, and add their sparse features and bins to `first_product`.

    Returns:
        The index in the batch of the first invalid row, or `NO_INVALID_ROW`.
    """
    parameters = read_vector(job[_PARAMETERS], np.float32)
    plan = read_matrix(job[_PLAN], np.int64)
    dense = read_matrix(job[_DENSE], np.float32)
    indptr = read_vector(job[_INDPTR], np.int32)
    indices = read_vector(job[_INDICES], np.int32)
    data = read_vector(job[_DATA], np.float32)
    feature_count = plan[0, packing.FEATURE_COUNT]
    max_squared_norm = parameters[plan[0, packing.MAX_SQUARED_NORM_OFFSET]]
    for row in range(start, start + row_count):
        begin, end = (indptr[row], indptr[row + 1]) if len(indptr) else (0, 0)
        row_indices = indices[begin:end]
        row_values = data[begin:end]
        if not 0 <= begin <= end <= len(indices) or not row_kernels.is_valid_row(
            dense[row], row_indices, row_values, feature_count, max_squared_norm
        ):
            return row
        out_address = get_address(first_product[row - start])
        row_kernels.accumulate_sparse_and_bins(
            parameters, plan, dense[row], row_indices, row_values, scratch, out_address
        )
    return NO_INVALID_ROW


@inline_kernel
def _write_outputs(
    job: Array, thread_index: int, start: int, inverse_stds: Array, scratch: Array
) -> None:
    """Turn a block's last product into its scores and labels. `inverse_stds` has one per row."""
    parameters = read_vector(job[_PARAMETERS], np.float32)
    plan = read_matrix(job[_PLAN], np.int64)
    packed_links = read_vector(job[_LINKS], np.int64)
    scores = read_matrix(job[_SCORES], np.float32)
    labels = read_vector(job[_LABELS], np.int64)
    mode = job[_SCALARS, _MODE]
    header = plan[0]
    layer_count = len(plan) - 3
    width = header[packing.HIDDEN_WIDTH]
    class_count = header[packing.CLASS_COUNT]
    is_multilabel = header[packing.IS_MULTILABEL] != 0
    is_sparse = len(read_vector(job[_INDPTR], np.int32)) > 0
    should_check_margin = header[packing.MIN_MARGIN_OFFSET] > 0 and not is_sparse
    decision_offsets = parameters[header[packing.DECISION_BIAS_OFFSET] :]
    output_bias = parameters[plan[layer_count, BIAS_OFFSET] :]
    extra_bias = parameters[plan[1, BIAS_OFFSET] + width :]
    first_product = _get_buffer(job, thread_index, np.int64(1))
    last_product = _get_buffer(job, thread_index, layer_count)
    for row in range(len(inverse_stds)):
        logits = last_product[row]
        extra_product = first_product[row, width:]
        for j in range(class_count):
            logits[j] = logits[j] * inverse_stds[row] + output_bias[j]
            if header[packing.EXTRA_COLUMN_COUNT]:  # the linear path
                logits[j] += extra_product[j] + extra_bias[j]
        if len(packed_links):
            projected = _get_buffer(job, thread_index, layer_count + 1)[row]
            link_bias = parameters[plan[-2, BIAS_OFFSET] :]
            bias_count = plan[-1, INPUT_COUNT] + class_count
            for j in range(plan[-2, COLUMN_COUNT]):
                projected[j] = link_bias[j] if j < bias_count else np.float32(0)
            for j in range(class_count, header[packing.EXTRA_COLUMN_COUNT]):
                projected[j - class_count] += extra_product[j] + extra_bias[j]
            vectors = read_matrix(job[_VECTORS], np.int8)
            apply_link_network(
                parameters, plan, vectors, packed_links, logits, projected, scratch.view(np.float32)
            )
        has_low_margin = (
            should_check_margin
            and row_kernels.compute_margin(logits, class_count, decision_offsets)
            < parameters[header[packing.MIN_MARGIN_OFFSET]]
        )
        if len(labels):
            best_class = row_kernels.find_best_class(logits, class_count, decision_offsets)
            labels[start + row] = LOW_MARGIN if has_low_margin else best_class
        if mode == LABELS:
            continue
        for j in range(class_count):
            scores[start + row, j] = logits[j]
        for j in range(class_count, scores.shape[1]):
            scores[start + row, j] = extra_product[j] + extra_bias[j]
    if mode == PROBABILITIES:
        row_kernels.apply_activation(scores[start : start + len(inverse_stds)], is_multilabel)


@outline_kernel
def _run_rows(job: Array, thread_index: int) -> int:
    """Run the network on one thread's rows. Return the first invalid row, or `NO_INVALID_ROW`."""
    parameters = read_vector(job[_PARAMETERS], np.float32)
    plan = read_matrix(job[_PLAN], np.int64)
    dense = read_matrix(job[_DENSE], np.float32)
    scratch = read_vector(job[_SCRATCH + thread_index], np.int32)
    inverse_stds = scratch.view(np.float32)  # LayerNorm's factor, applied one layer later
    scratch = scratch[BLOCK_ROW_COUNT:]
    block_size = job[_SCALARS, _BLOCK_SIZE]
    split_row = job[_SCALARS, _SPLIT_ROW]
    first_row, stop_row = (split_row, len(dense)) if thread_index else (0, split_row)
    layer_count = len(plan) - 3
    for start in range(first_row, stop_row, block_size):
        row_count = min(block_size, stop_row - start)
        layer_input = dense[start:]
        for i in range(1, layer_count + 1):
            input_count = dense.shape[1] if i == 1 else plan[i, INPUT_COUNT]
            layer_output = _get_buffer(job, thread_index, i)
            if job[_SCALARS, _SPLITS_COLUMNS] and find_split_column(plan[i], input_count):
                post_task(job, i)
                for half in range(2):
                    if half == 0 or reclaim_task(job, i):
                        _multiply_half(job, i, half)
            else:
                multiply_block(
                    parameters,
                    plan[i],
                    layer_input,
                    row_count,
                    input_count,
                    (np.int64(0), plan[i, COLUMN_COUNT]),
                    layer_output,
                    scratch,
                    i > 1 or input_count == plan[0, packing.FEATURE_COUNT],
                )
            if i == 1:
                invalid_row: int = _complete_first_layer(
                    job, start, row_count, layer_output, scratch
                )
                if invalid_row != NO_INVALID_ROW:
                    return invalid_row
            if i < layer_count:
                bias = parameters[plan[i, BIAS_OFFSET] :]
                for row in range(row_count):
                    scale = np.float32(1) if i == 1 else inverse_stds[row]
                    inverse_stds[row] = row_kernels.apply_relu(
                        layer_output[row], plan[i + 1, INPUT_COUNT], scale, bias
                    )
            layer_input = layer_output
        _write_outputs(job, thread_index, start, inverse_stds[:row_count], scratch)
    return NO_INVALID_ROW


@inline_kernel
def _keep_alive(buffers: Array, scratch: Array) -> None:
    """Do nothing. Numba frees an array after its last use, and `job` has only its address."""


@compile_kernel(
    int64(
        make_readonly_array_type(float32),  # parameters
        make_readonly_array_type(int64, 2),  # plan
        optional(make_readonly_array_type(int8, 2)),  # vectors
        optional(make_readonly_array_type(float32, 2)),  # dense
        optional(make_readonly_array_type(int32)),  # indptr
        optional(make_readonly_array_type(int32)),  # indices
        optional(make_readonly_array_type(float32)),  # data
        optional(make_readonly_array_type(int64)),  # packed_links
        optional(float32[:, ::1]),  # scores
        optional(int64[::1]),  # labels
        optional(int64[:, ::1]),  # mailbox
        int64,  # mode
    )
)
def forward(
    parameters: Array,
    plan: Array,
    vectors: Array | None,
    dense: Array | None,
    indptr: Array | None,
    indices: Array | None,
    data: Array | None,
    packed_links: Array | None,
    scores: Array | None,
    labels: Array | None,
    mailbox: Array | None,
    mode: int,
) -> int:
    """Run the network on a batch, and write the results to `scores` and `labels`.

    Args:
        parameters: The packed weights.
        plan: The sizes and offsets that describe `parameters`.
        vectors: The link model's vectors, shape (vector_count, vector_size).
        dense: The first features of each row, shape (row_count, dense_count).
        indptr, indices, data: The other features in CSR form. They or `dense` may be None.
        packed_links: None, or for a batch of one row its `RowLinks`, flattened as
            [len(channel_counts), *channel_counts, *vector_indices].
        scores: Receives the logits or probabilities, unless `mode` is LABELS. Columns after the
            classes receive the row's contribution to the link network's hidden units.
        labels: Receives each row's class index or `LOW_MARGIN`, unless it is None.
        mailbox: The spin worker's, to give it half of the batch, or None.
        mode: LOGITS, PROBABILITIES or LABELS, or `_SERVE` from `serve_tasks`.

    Returns:
        The index of the first invalid row, at which the kernel stops, or `NO_INVALID_ROW`.
    """
    # Slicing removes `optional` from the type. `np.asarray` would make loading import SciPy.
    job = np.empty(MAILBOX_SHAPE, np.int64) if mailbox is None else mailbox[:]
    if mode == _SERVE:
        for _ in range(_MAX_TASK_COUNT):
            task = claim_task(job)
            if task == NO_TASK:
                break
            if task == _ROWS_TASK:
                job[_RESULT, 0] = _run_rows(job, np.int64(1))
            else:
                _multiply_half(job, task, 1)
            complete_task(job)
        return NO_INVALID_ROW

    write_array(job[_PARAMETERS], parameters)
    write_array(job[_PLAN], plan)
    write_array(job[_VECTORS], vectors)
    write_array(job[_DENSE], dense)
    write_array(job[_INDPTR], indptr)
    write_array(job[_INDICES], indices)
    write_array(job[_DATA], data)
    write_array(job[_LINKS], packed_links)
    write_array(job[_SCORES], scores)
    write_array(job[_LABELS], labels)
    if dense is None:
        job[_DENSE, 1] = job[_INDPTR, 1] - 1
    row_count, dense_count = read_matrix(job[_DENSE], np.float32).shape
    thread_count = 1 if mailbox is None else 2
    max_block_size = max(min(BLOCK_ROW_COUNT, _MAX_BLOCK_VALUE_COUNT // (dense_count + 1)), 1)
    splits_columns = thread_count == 2 and row_count <= min(FEW_ROW_COUNT, max_block_size)
    split_row = row_count if splits_columns else -(-row_count // thread_count)
    block_size = max(min(max_block_size, split_row), 1)
    # Padded, because rows that are a multiple of 4 kB apart would map to the same cache set.
    row_stride = plan[0, packing.MAX_COLUMN_COUNT] + 16
    max_length = max(dense_count, plan[0, packing.MAX_COLUMN_COUNT], job[_VECTORS, 2])
    scratch_size = (
        BLOCK_ROW_COUNT
        + 2 * max_length
        + block_size * (max_length // 4 + _SCRATCH_WORDS_PER_ROW)
        + 5 * plan[0, packing.BINNED_FEATURE_COUNT]
    )
    # All memory is allocated here, because nothing may raise while a task is posted.
    buffers = np.empty(
        (thread_count, 3 * (block_size + _PADDING_ROW_COUNT), row_stride), np.float32
    )
    scratch = np.empty((thread_count, scratch_size), np.int32)
    for thread_index in range(thread_count):
        write_array(job[_BUFFERS + thread_index], buffers[thread_index])
        write_array(job[_SCRATCH + thread_index], scratch[thread_index])
    job[_SCALARS, _MODE] = mode
    job[_SCALARS, _BLOCK_SIZE] = block_size
    job[_SCALARS, _SPLIT_ROW] = split_row
    job[_SCALARS, _SPLITS_COLUMNS] = splits_columns

    if split_row < row_count:
        post_task(job, np.int64(_ROWS_TASK))
    invalid_row: int = _run_rows(job, np.int64(0))
    if split_row < row_count:
        if reclaim_task(job, np.int64(_ROWS_TASK)):
            job[_RESULT, 0] = _run_rows(job, np.int64(1))
        if invalid_row == NO_INVALID_ROW:
            invalid_row = job[_RESULT, 0]
    _keep_alive(buffers, scratch)
    return invalid_row


def serve_tasks(mailbox: Array) -> None:
    """Run the tasks that `forward` posts to `mailbox`, until none comes or after a few thousand.

    It is a mode of `forward`, because a second kernel would compile and load the same code again.
    """
    forward(np.empty(0, np.float32), np.empty((0, 0), np.int64), *[None] * 8, mailbox, _SERVE)
