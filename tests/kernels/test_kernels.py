"""Shapes that break other batch norms, on every back end and with each variant forced."""

import ctypes
import itertools
import mmap
import os

import pytest
import torch

import bnkernels
from oracle import (
    DTYPES,
    FORCED,
    LAYOUTS,
    PATTERN_SHAPES,
    assert_within,
    check,
    check_variants,
    draw,
    in_layout,
    name_of,
    ours,
)

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


@each_dtype
@each_layout
def test_large_batches_of_small_planes(backend, dtype, layout):
    shapes = [
        (1024, 2, 1, 1),
        (1024, 4, 3, 3),
        (1024, 4, 7, 7),
        (767, 4, 3, 3),
        (768, 4, 3, 3),
        (769, 4, 3, 3),
    ]
    for shape in shapes:
        check_variants(backend, draw(shape, dtype, layout, backend.device))


@each_dtype
@each_layout
@pytest.mark.slow
def test_rows_that_no_vector_divides(backend, dtype, layout):
    for shape in [(32, 58, 7, 7), (8, 258, 5, 5), (769, 5, 1, 1), (3, 2047, 1, 3), (9, 1, 3, 5)]:
        check_variants(backend, draw(shape, dtype, layout, backend.device))


@pytest.fixture
def guarded_outputs(monkeypatch):
    """Gives every output a margin of known bytes, and checks them afterwards."""
    margin, buffers, empty_like = 256, [], torch.empty_like

    def with_margins(like, **options):
        if options:
            return empty_like(like, **options)
        buffers.append(
            torch.full([like.nbytes + 2 * margin], 0xAB, dtype=torch.uint8, device=like.device)
        )
        return (
            buffers[-1][margin:-margin]
            .view(like.dtype)
            .as_strided(like.shape, like.stride())
            .detach()
        )

    monkeypatch.setattr(torch, "empty_like", with_margins)
    yield
    assert buffers
    for buffer in buffers:
        assert (buffer[:margin] == 0xAB).all() and (buffer[-margin:] == 0xAB).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=name_of)
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((64, 3, 227, 227), "nchw"),
        ((16, 96, 35, 35), "nchw"),
        ((16, 80, 73, 73), "nchw"),
        ((1, 65, 100, 100), "nhwc"),
    ],
    ids=name_of,
)
@pytest.mark.slow
def test_vector_tails(main_backend, guarded_outputs, shape, layout, dtype):
    if main_backend.emulator:
        shape = (min(shape[0], 2), *shape[1:])
    check_variants(main_backend, draw(shape, dtype, layout, main_backend.device))


@each_dtype
@each_layout
def test_nothing_is_written_around_outputs(backend, guarded_outputs, dtype, layout):
    for shape in PATTERN_SHAPES:
        check_variants(backend, draw(shape, dtype, layout, backend.device))


@each_dtype
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("fused", [False, True])
def test_a_tensor_that_ends_anywhere_in_a_vector(main_backend, dtype, training, fused):
    for length, variant in itertools.product(range(129, 137), FORCED):
        data = draw((3, 5, length), dtype, "nchw", main_backend.device, residual=fused)
        check(data, training, variant=variant, activation="relu" if fused else None)


def _before_a_hole(tensor):
    """A copy whose last byte is followed by a page that faults."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, size + mmap.PAGESIZE)
    hole = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + size
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(hole), mmap.PAGESIZE, 0) == 0
    flat = torch.frombuffer(
        memory, dtype=tensor.dtype, count=tensor.numel(), offset=size - tensor.nbytes
    )
    return flat.as_strided(tensor.shape, tensor.stride()).copy_(tensor)


@each_layout
def test_nothing_is_read_past_the_end(backend, layout):
    for shape in PATTERN_SHAPES:
        data = draw(shape, torch.float16, layout, backend.device)
        if backend.device.type == "cpu":  # on a card, compute-sanitizer watches instead
            data.x, data.grad = _before_a_hole(data.x), _before_a_hole(data.grad)
        check_variants(backend, data)


def _one_element_in(tensor):
    return (
        tensor.new_empty(tensor.numel() + 1)
        .as_strided(tensor.shape, tensor.stride(), 1)
        .copy_(tensor)
    )


@each_dtype
@each_layout
@pytest.mark.parametrize("which", ["x", "grad"])
def test_misaligned_views(backend, dtype, layout, which):
    for shape in PATTERN_SHAPES[:3]:
        data = draw(shape, dtype, layout, backend.device)
        setattr(data, which, _one_element_in(getattr(data, which)))
        check_variants(backend, data)


@pytest.mark.parametrize(
    "shape", [(70000, 3, 1, 1), (900000, 2, 1, 1), (70000, 2, 2, 2)], ids=name_of
)
@pytest.mark.slow
def test_any_batch_size(main_backend, shape):
    check_variants(main_backend, draw(shape, device=main_backend.device))


@each_layout
@pytest.mark.parametrize(
    "shape", [(40, 6), (9, 6, 11), (4, 6, 3, 5, 2), (3, 4, 2, 3, 2, 2)], ids=name_of
)
def test_every_rank(backend, shape, layout):
    check_variants(backend, draw(shape, layout=layout, device=backend.device))


@each_dtype
@each_layout
@pytest.mark.parametrize("variant", FORCED)
def test_eval(backend, dtype, layout, variant):
    for shape in PATTERN_SHAPES:
        check(draw(shape, dtype, layout, backend.device), training=False, variant=variant)


@each_dtype
@pytest.mark.parametrize("training", [True, False])
def test_parameters_of_either_type_or_absent(backend, dtype, training):
    for parameters in (dtype, torch.float32):
        for absent in ([], ["weight"], ["bias"], ["weight", "bias"]):
            data = draw((6, 5, 4, 4), dtype, device=backend.device, parameters=parameters)
            vars(data).update(dict.fromkeys(absent))
            got = check(data, training)
            assert got["output"].dtype == got["grad_input"].dtype == dtype
            assert all(got[f"grad_{p}"].dtype == parameters for p in {"weight", "bias"} - {*absent})


@each_layout
@pytest.mark.parametrize("variant", FORCED)
def test_agrees_with_the_reference_module(backend, layout, variant):
    data = draw((9, 6, 5, 7), torch.float64, layout, backend.device)
    got = ours(data, variant=variant)
    x, grad, weight, bias = (t.cpu().numpy() for t in (data.x, data.grad, data.weight, data.bias))
    y, mean, invstd = bnkernels.reference.forward(x, weight, bias)
    wanted = y, *bnkernels.reference.backward(grad, x, weight, mean, invstd)
    for name, want in zip(("output", "grad_input", "grad_weight", "grad_bias"), wanted):
        assert_within(got[name], torch.from_numpy(want))


@pytest.mark.slow
def test_outputs_that_bypass_the_cache(cpu):
    for shape, layout in [((16, 64, 64, 64), "nchw"), ((17, 48, 75, 75), "nhwc")]:
        assert bnkernels.explain(
            shape,
            memory_format=torch.channels_last if layout == "nhwc" else torch.contiguous_format,
        ).bypass
        check(draw(shape, layout=layout, residual=True), activation="relu")
        check_variants(cpu, draw(shape, layout=layout))


@pytest.mark.skipif(
    not os.environ.get("BNKERNELS_TEST_HUGE"), reason="needs 13 GB: set BNKERNELS_TEST_HUGE=1"
)
@each_layout
def test_over_two_billion_elements(main_backend, layout):
    """The batch repeats one block, so every block of the results must equal that block's own."""
    block = draw((4, 8, 129, 129), torch.float16, layout, main_backend.device)
    repeats = 2**31 // block.x.numel() + 2
    y, mean, invstd = bnkernels.batch_norm_forward(block.x, block.weight, block.bias)
    want = bnkernels.batch_norm_backward(block.grad, block.x, block.weight, mean, invstd)

    def repeated(tensor):
        ordered = tensor if layout == "nchw" else tensor.movedim(1, -1)
        whole = ordered.repeat(repeats, 1, 1, 1)
        return whole if layout == "nchw" else whole.movedim(-1, 1)

    def assert_repeats(whole, part):
        for i in (0, repeats // 2, repeats - 2, repeats - 1):
            assert_within(in_layout(whole[4 * i : 4 * i + 4], "nchw"), part)

    x = repeated(block.x)
    output, mean, invstd = bnkernels.batch_norm_forward(x, block.weight, block.bias)
    assert_repeats(output, y)
    del output
    got = bnkernels.batch_norm_backward(repeated(block.grad), x, block.weight, mean, invstd)
    assert_repeats(got[0], want[0])
    assert_within(got[1], want[1] * repeats)
    assert_within(got[2], want[2] * repeats)
