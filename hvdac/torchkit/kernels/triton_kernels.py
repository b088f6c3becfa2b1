"""The Triton kernels of the fused GPU step. `fused` launches them, and explains what they are for.

A pointer argument that is None is compiled away, with the code that would use it. All arithmetic
is in fp32. Triton reads the annotations of a kernel's arguments, so only constants have them.
"""

import triton
import triton.language as tl


@triton.jit
def _tile(block, rows, channels, ROWS: tl.constexpr, CHANNELS: tl.constexpr):
    """Returns the offsets of one tile of a [rows, channels] matrix, and which of them exist."""
    row = block.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    exists = (row < rows)[:, None] & (channel < channels)[None, :]
    return row[:, None] * channels + channel[None, :], exists


@triton.jit
def _reduced(angle):
    """Subtracts the nearest multiple of pi, which changes neither Snake nor its derivatives."""
    turns = tl.floor(angle * 0.3183098861837907 + 0.5)
    return angle - turns * 3.140625 - turns * 9.67653589793e-4  # the first product is exact


@triton.jit
def _sine(x):
    """Taylor's series, as exact as fp32 within pi / 2 of zero. `tl.sin` needs more registers."""
    square = x * x
    series = square * (-1 / 39916800) + 1 / 362880
    series = series * square - 1 / 5040
    series = series * square + 1 / 120
    series = series * square - 1 / 6
    return x * (series * square + 1)


@triton.jit(do_not_specialize=["rows"])
def activate(
    x_ptr,
    bias_ptr,
    residual_ptr,
    alpha_ptr,
    sum_ptr,
    out_ptr,
    rows,
    channels,
    slope,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """Writes sum = x + bias + residual, and out = Snake(sum), or with no alpha LeakyReLU(sum)."""
    offsets, exists = _tile(tl.program_id(0), rows, channels, ROWS, CHANNELS)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    x = tl.load(x_ptr + offsets, exists, 0).to(tl.float32)
    if bias_ptr is not None:
        x += tl.load(bias_ptr + channel, channel < channels, 0)[None, :]
    if residual_ptr is not None:
        x += tl.load(residual_ptr + offsets, exists, 0).to(tl.float32)
    if sum_ptr is not None:
        tl.store(sum_ptr + offsets, x, exists)
    if alpha_ptr is not None:
        alpha = tl.load(alpha_ptr + channel, channel < channels, 1)[None, :]
        sine = _sine(_reduced(alpha * x))
        x += sine * sine * (1 / (alpha + 1e-9))
    else:
        x = tl.where(x > 0, x, slope * x)
    tl.store(out_ptr + offsets, x, exists)


@triton.jit(do_not_specialize=["rows"])
def activate_backward(
    out_grad_ptr,
    sum_grad_ptr,
    saved_ptr,
    bias_ptr,
    alpha_ptr,
    x_grad_ptr,
    bias_grad_ptr,
    alpha_grad_ptr,
    rows,
    channels,
    slope,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """Writes the gradient for x, and adds those for bias and alpha to theirs.

    Snake's input is `saved` + bias. For LeakyReLU, `saved` is its output, which has the same sign.
    """
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    bias_grad = tl.zeros([ROWS, CHANNELS], tl.float32)
    alpha_grad = tl.zeros([ROWS, CHANNELS], tl.float32)
    block = tl.program_id(0)
    while block * ROWS < rows:
        offsets, exists = _tile(block, rows, channels, ROWS, CHANNELS)
        grad = tl.load(out_grad_ptr + offsets, exists, 0).to(tl.float32)
        if saved_ptr is not None:
            x = tl.load(saved_ptr + offsets, exists, 0).to(tl.float32)
            if bias_ptr is not None:
                x += tl.load(bias_ptr + channel, channel < channels, 0)[None, :]
            if alpha_ptr is not None:
                alpha = tl.load(alpha_ptr + channel, channel < channels, 1)[None, :]
                angle = _reduced(alpha * x)
                scaled_sine = _sine(angle) * (1 / (alpha + 1e-9))
                derivative = 2 * scaled_sine * _sine(1.5707963267948966 - tl.abs(angle))
                alpha_grad += grad * (x * derivative - scaled_sine * scaled_sine)
                grad *= 1 + alpha * derivative
            else:
                grad = tl.where(x > 0, grad, slope * grad)
        if sum_grad_ptr is not None:
            grad += tl.load(sum_grad_ptr + offsets, exists, 0).to(tl.float32)
        tl.store(x_grad_ptr + offsets, grad, exists)
        bias_grad += grad
        block += tl.num_programs(0)
    if bias_grad_ptr is not None:
        tl.atomic_add(bias_grad_ptr + channel, tl.sum(bias_grad, 0), channel < channels, "relaxed")
    if alpha_grad_ptr is not None:
        tl.atomic_add(
            alpha_grad_ptr + channel, tl.sum(alpha_grad, 0), channel < channels, "relaxed"
        )


@triton.jit
def _address(entry_ptr):
    return tl.load(entry_ptr).to(tl.pointer_type(tl.float32))


@triton.jit
def weight_norm(table_ptr, out_ptr, BLOCK: tl.constexpr):
    """Writes g * v / |v| for one row of one weight. `fused.WeightTable` describes the table."""
    entry = table_ptr + 7 * tl.program_id(0)
    v_ptr, g_ptr, length = _address(entry), _address(entry + 1), tl.load(entry + 4)
    out_ptr += tl.load(entry + 5)
    squares = tl.zeros([BLOCK], tl.float32)
    start = 0
    while start < length:
        i = start + tl.arange(0, BLOCK)
        v = tl.load(v_ptr + i, i < length, 0)
        squares += v * v
        start += BLOCK
    scale = tl.load(g_ptr) / tl.sqrt(tl.sum(squares))
    start = 0
    while start < length:
        i = start + tl.arange(0, BLOCK)
        tl.store(out_ptr + i, scale * tl.load(v_ptr + i, i < length, 0), i < length)
        start += BLOCK


@triton.jit
def weight_norm_backward(table_ptr, grad_ptr, BLOCK: tl.constexpr):
    """Adds the gradients for one row's v and g to theirs."""
    entry = table_ptr + 7 * tl.program_id(0)
    v_ptr, g_ptr, length = _address(entry), _address(entry + 1), tl.load(entry + 4)
    v_grad_ptr, g_grad_ptr = _address(entry + 2), _address(entry + 3)
    grad_ptr += tl.load(entry + 6)
    squares, products = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    start = 0
    while start < length:
        i = start + tl.arange(0, BLOCK)
        v = tl.load(v_ptr + i, i < length, 0)
        squares += v * v
        products += v * tl.load(grad_ptr + i, i < length, 0).to(tl.float32)
        start += BLOCK
    norm = tl.sqrt(tl.sum(squares))
    g_grad, scale = tl.sum(products) / norm, tl.load(g_ptr) / norm
    tl.atomic_add(g_grad_ptr, g_grad, sem="relaxed")
    start = 0
    while start < length:
        i = start + tl.arange(0, BLOCK)
        v = tl.load(v_ptr + i, i < length, 0)
        grad = tl.load(grad_ptr + i, i < length, 0).to(tl.float32)
        earlier = tl.load(v_grad_ptr + i, i < length, 0)
        tl.store(v_grad_ptr + i, earlier + scale * (grad - v * (g_grad / norm)), i < length)
        start += BLOCK


@triton.jit
def l1_distances(
    a_ptrs, b_ptrs, sizes, total_ptr, grad_ptrs, scale, COUNT: tl.constexpr, BLOCK: tl.constexpr
):
    """Adds up the mean of abs(a - b) over pairs. Writes `scale` times its gradient for each a."""
    total = tl.zeros([BLOCK], tl.float32)
    for pair in tl.static_range(COUNT):
        weight = scale / sizes[pair]
        start = tl.program_id(0).to(tl.int64) * BLOCK
        while start < sizes[pair]:
            i = start + tl.arange(0, BLOCK)
            exists = i < sizes[pair]
            a = tl.load(a_ptrs[pair] + i, exists, 0).to(tl.float32)
            difference = a - tl.load(b_ptrs[pair] + i, exists, 0).to(tl.float32)
            total += tl.abs(difference) * (1 / sizes[pair])
            if grad_ptrs is not None:
                sign = (difference > 0).to(tl.float32) - (difference < 0).to(tl.float32)
                tl.store(grad_ptrs[pair] + i, weight * sign, exists)
            start += tl.num_programs(0) * BLOCK
    tl.atomic_add(total_ptr, tl.sum(total), sem="relaxed")
