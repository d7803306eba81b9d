"""The casts against torchao's, at the edges of the formats, and in shards."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dropless
from dropless.kernels import reference
from dropless.kernels.float8 import casts
from dropless.kernels.float8.casts import quantize, quantize_both_ways
from dropless.kernels.float8.formats import BLOCKS, E4M3, E5M2
from dropless.kernels.float8.mx import swizzle
from dropless.precision import to_mxfp8
from tests.kernels.oracle import GPU, among_nans

every_scaling = pytest.mark.parametrize("scaling", list(BLOCKS))
both_roundings = pytest.mark.parametrize("rounding", ["rceil", "floor"])


def bits(tensor):
    return tensor.view(torch.uint8).cpu()


def assert_same_cast(found, expected):
    torch.testing.assert_close(found.scale.cpu(), expected.scale, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(found.data.float().cpu(), expected.data.float(), rtol=0, atol=0, equal_nan=True)


def of_every_size(dtype):
    """A row for each power of two that fp32 has, then rows led by the values on which a rounding turns."""
    rows = torch.randn(277, 64).clamp(-1.9, 1.9) * torch.arange(-149, 128).double().exp2().float()[:, None]
    edges = torch.tensor(
        [0, 1, 448, 449, 464, 256, 511, 512, 448 * 2.0**-127, 3.38e38, torch.inf, -torch.inf, torch.nan]
    )
    edges = torch.cat([edges, edges.nextafter(torch.tensor(torch.inf))])
    led = torch.rand(len(edges), 64) * edges.nan_to_num(1, 1, 1)[:, None]
    led[:, 0] = edges
    return torch.cat([rows, led]).to(dtype)


@both_roundings
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mxfp8_has_torchaos_bits(rounding, dtype):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = of_every_size(dtype)[None]
    scale, data = mx.to_mx(x, E4M3, 32, mx.ScaleCalculationMode(rounding))
    found_data, found_scale = to_mxfp8(x, rounding)
    assert (found_data.dtype, found_scale.dtype) == (data.dtype, scale.dtype)
    assert torch.equal(bits(found_scale), bits(scale))
    assert torch.equal(bits(found_data), bits(data))


@both_roundings
def test_mxfp8_takes_any_shape_and_strides(rounding):
    x = torch.randn(3, 5, 45)
    data, scale = to_mxfp8(among_nans(x, order=(2, 0, 1)), rounding)
    padded_data, padded_scale = to_mxfp8(torch.nn.functional.pad(x, (0, 19)), rounding)
    assert torch.equal(bits(data), bits(padded_data)[..., :45])
    assert torch.equal(bits(scale), bits(padded_scale))
    assert [part.shape for part in to_mxfp8(torch.empty(0, 64), rounding)] == [(0, 64), (0, 2)]
    assert [part.shape for part in to_mxfp8(torch.empty(0), rounding)] == [(0,), (0,)]


def test_mxfp8_refuses_what_it_cannot_cast():
    with pytest.raises(dropless.DroplessError, match="rounding is 'even'"):
        to_mxfp8(torch.ones(32), "even")
    with pytest.raises(dropless.DroplessError, match="must hold floats"):
        to_mxfp8(torch.ones(32, dtype=torch.int32))


def test_the_mxfp8_recipe_casts_as_to_mxfp8_does():
    x = of_every_size(torch.bfloat16)[40:277]
    cast, (data, scale) = quantize(x, "1x32"), to_mxfp8(x)
    assert torch.equal(bits(cast.data), bits(data))
    assert torch.equal(cast.scale, scale.float())


@pytest.mark.parametrize("shape", [(128, 4), (200, 7), (1, 1)])
def test_blackwells_scale_layout_is_torchaos(shape):
    layout = pytest.importorskip("torchao.prototype.mx_formats.utils")
    exponents = torch.randint(1, 255, shape, dtype=torch.uint8)
    assert torch.equal(bits(swizzle((exponents.int() << 23).view(torch.float32))), layout.to_blocked(exponents))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("scaling", ["tensor", "matrix", "row", "1x128", "128x128"])
def test_float8_casts_have_torchaos_bits(scaling, dtype):
    theirs = pytest.importorskip("torchao.float8.float8_scaling_utils")
    x = torch.randn(256, 384) * torch.randn(256, 1).mul(4).exp2()
    rows, columns = BLOCKS[scaling][0] or 256, BLOCKS[scaling][1] or 384

    def block_by_block(matrix):
        return matrix.view(-1, rows, 384 // columns, columns).transpose(1, 2).reshape(-1, rows * columns)

    expected = theirs.hp_tensor_to_float8_dynamic(
        block_by_block(x),
        dtype,
        theirs.LinearMMConfig(),
        scaling_granularity=theirs.ScalingGranularity.AXISWISE,
        axiswise_dim=-1,
        round_scales_to_power_of_2=scaling != "tensor",
    )
    found = quantize(x, scaling, dtype)
    assert torch.equal(block_by_block(bits(found.data)), bits(expected._data))
    assert torch.equal(found.scale.flatten(), expected._scale.reciprocal().flatten())


@every_scaling
@given(st.integers(1, 140), st.integers(1, 270), st.sampled_from([0, 1e-42, 1e-9, 1, 3.4e38]))
def test_a_cast_keeps_four_bits_of_any_finite_matrix(scaling, height, width, size):
    x = (torch.rand(height, width, generator=torch.Generator().manual_seed(width)) * 2 - 1) * size
    for cast, matrix in zip(quantize_both_ways(x, scaling), (x, x.T), strict=True):
        error = (cast.dequantize(torch.float32).double() - matrix).abs()
        assert (error <= matrix.double().abs() / 16 + size * 2**-14 + 1e-40).all()


@every_scaling
@pytest.mark.parametrize("poison", [torch.nan, -torch.inf])
def test_a_cast_does_not_hide_a_value_that_is_not_finite(scaling, poison):
    x = torch.randn(2, 130, 130)
    x[1, 129, 3] = poison
    values = quantize(x, scaling).dequantize(torch.float32)
    assert values[1, 129, 3].isnan()
    assert values[0].isfinite().all()


def test_an_outlier_that_the_sample_misses_is_not_clipped():
    x = torch.randn(3, 130, 16)
    x[1, 65, 7], x[2, ::64] = 1000, 0
    sampled, whole = quantize(x, "sampled"), quantize(x, "matrix")
    assert sampled.scale[0] > whole.scale[0]
    assert torch.equal(sampled.dequantize(torch.float32)[1:], whole.dequantize(torch.float32)[1:])


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("axis", [0, 1])
def test_quantised_shards_are_slices_of_the_quantised_whole(axis, compiled):
    def cast(x):
        data, scale = to_mxfp8(x)
        plain, transposed = quantize_both_ways(x, "1x32")
        return bits(data), bits(scale), bits(plain.data), plain.scale, bits(transposed.data).T, transposed.scale.T

    x = torch.randn(128, 256, dtype=torch.bfloat16) * torch.randn(256).exp2().bfloat16()
    cast_shard = torch.compile(cast, fullgraph=True, backend="aot_eager") if compiled else cast
    shards = [cast_shard(shard) for shard in x.chunk(4, axis)]
    for whole, parts in zip(cast(x), zip(*shards, strict=True), strict=True):
        assert torch.equal(torch.cat(parts, axis), whole)


@every_scaling
@pytest.mark.skipif(GPU, reason="the interpreter is off")
@pytest.mark.parametrize("transposed", [False, True])
def test_the_triton_kernels_place_values_and_scales_as_torch_does(scaling, transposed, monkeypatch):
    """Powers of two, as the interpreter does not round as the hardware does."""
    x = torch.randint(4, (2, 131, 140)).float().exp2() * torch.randint(4, (2, 131, 1)).float().exp2()
    x[0, :, 128:] /= 8
    x[1, ::64], x[1, 1, 1] = 1, 448
    x[0, 0, 0] = 448 if scaling == "tensor" else 1
    expected = quantize_both_ways(x, scaling, transposed=transposed)
    monkeypatch.setattr(casts, "_has_kernel", lambda x: True)
    for found, wanted in zip(quantize_both_ways(among_nans(x), scaling, transposed=transposed), expected, strict=True):
        assert_same_cast(found, wanted)


@pytest.mark.skipif(GPU, reason="the interpreter is off")
def test_the_token_kernel_gives_each_row_its_tokens_scale():
    from dropless.kernels.triton.casts import cast_tokens

    x = torch.randint(4, (37, 200)).float().exp2() * torch.randint(9, (37, 1)).float().exp2()
    ids = torch.randint(-1, 4, (37, 3))
    routes, live = reference.sort_pairs(ids, torch.ones(37, 3), 4, ids.numel()), int((ids >= 0).sum())
    (data, scales), expected = cast_tokens(x, routes), quantize(x, "row")
    assert torch.equal(bits(data), bits(expected.data))
    assert torch.equal(scales[:live], expected.scale[routes.tokens[:live], 0])


@pytest.mark.gpu
@every_scaling
def test_casts_on_the_gpu_have_the_cpus_bits(scaling):
    x = torch.randn(4, 303, 272).bfloat16()
    x[1, :, :64], x[2, 65, 7], x[3, ::64] = of_every_size(torch.bfloat16), 1000, 0
    x[1][x[1].abs() < 2**-126] = 0  # a GPU may flush these
    dtype = E5M2 if scaling == "matrix" else E4M3
    assert_same_cast(quantize(x.cuda(), scaling, dtype), quantize(x, scaling, dtype))
    for found, expected in zip(*(quantize_both_ways(y, scaling, dtype) for y in (x.cuda(), x)), strict=True):
        assert_same_cast(found, expected)
