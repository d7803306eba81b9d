"""The Hopper kernels compile, and are cached safely. This needs NVRTC, but no GPU."""

import itertools
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dropless import apply_experts
from dropless.cache import cache_folder
from dropless.kernels.hopper import compiler, variants
from dropless.kernels.interface import ACTIVATIONS, Form
from tests.kernels.oracle import HOPPER, assert_close, expected_results, make_case, output_and_gradients

pytest.importorskip("cuda.bindings.nvrtc")

BOTH = (False, True)
CLAMPED = Form("silu", True, False, False, 7.0, 7.0, 1.702, 1.0)
SMALL = variants.ragged_rows("multiply_rows", False, 2, 64, 64, False, None)


def case(variant, sampled):
    return pytest.param(variant, marks=() if sampled else pytest.mark.exhaustive)


def crossed_epilogues():
    """All switches crossed. `make test` takes each pair in all its values, and SwiGLU's usual variants."""
    for number, back, gated, before, float16, across in itertools.product(range(4), *[BOTH] * 5):
        form, name = Form(ACTIVATIONS[number], gated, before), "project_back" if back else "project_up"
        sampled = float16 == back ^ gated ^ (number % 2) and across == back ^ before ^ (number // 2)
        sampled &= before == gated ^ (number % 2)
        usual = form == Form("silu", True, False) and not float16
        yield case(variants.ragged_rows(name, float16, 64, 2048, 1024, across, form), sampled or usual)


def every_variant():
    """All switches crossed at one size; then, for the usual form, sizes whose edges take other code."""
    yield from crossed_epilogues()
    for float16, across in itertools.product(BOTH, BOTH):
        yield case(variants.ragged_rows("multiply_rows", float16, 64, 2048, 1024, across, None), float16 == across)
        for add, choices in itertools.product(BOTH, [0, 8]):
            sampled = float16 == across ^ add ^ bool(choices)
            yield case(variants.ragged_depth(float16, 64, 2048, 1024, across, add, choices), sampled)
    for dim, width, top_k, before in [(2048, 1408, 6, 0), (520, 328, 1, 1), (72, 24, 3, 0), (2880, 720, 5, 0)]:
        form, sampled = Form("silu", True, bool(before)), dim == 520  # which is ragged on every side
        yield case(variants.ragged_rows("project_up", False, 5, dim, width, False, form), sampled)
        yield case(variants.ragged_rows("multiply_rows", False, 5, width, dim, False, None), sampled)
        yield case(variants.ragged_rows("project_back", False, 5, dim, width, True, form), sampled)
        yield case(variants.ragged_depth(False, 5, dim, width, False, True, 0), sampled)
        yield variants.ragged_depth(False, 5, dim, 2 * width, True, True, top_k)
    for add in BOTH:
        yield variants.ragged_depth(False, 32, 2880, 5760, True, add, 4, True)
    yield variants.ragged_depth(False, 4, 2048, 1536, True, False, 0, optional=True)
    yield variants.ragged_depth(False, 128, 4096, 2816, True, True, 8, narrow=True)
    yield case(variants.ragged_depth(True, 128, 4096, 1408, False, True, 0, narrow=True), False)
    for form, rank in [(CLAMPED, 0), (CLAMPED._replace(interleaved=True), 16), (Form("relu2", False, False), 72)]:
        across = form.interleaved
        yield variants.ragged_rows("project_up", False, 32, 2880, 2880, across, form, None, True, rank)
        yield variants.ragged_rows("multiply_rows", False, 32, 2880, 2880, across, None, None, True, rank)
        yield variants.ragged_rows("project_back", False, 32, 2880, 2880, not across, form, None, False, rank)


@pytest.mark.parametrize("variant", list(every_variant()), ids=lambda variant: variant.name)
def test_a_variant_compiles_with_no_spill_and_no_serialised_product(variant):
    _, report = compiler.compile_kernel(variant.file, dict(variant.constants))
    assert re.findall(r"(\d+) bytes spill", report) == ["0", "0"], variant.constants
    assert not re.search(r"C75\d\d|warning", report)


def machine_code(variant, folder):
    (folder / "kernel").write_bytes(compiler.cubin(variant.file, dict(variant.constants)))
    disassembler = pytest.importorskip("triton").knobs.nvidia.nvdisasm.path
    return subprocess.check_output([disassembler, "-c", folder / "kernel"], text=True)


@pytest.mark.parametrize(
    ("variant", "instruction"),
    [
        (variants.ragged_rows("project_back", False, 5, 1536, 256, True, Form("silu", True, False)), "LDGSTS"),
        (variants.ragged_rows("project_back", False, 5, 1536, 256, True, Form("silu", True, False)), "HGMMA"),
        (variants.ragged_depth(False, 5, 1536, 256, False, False, 0), "LDGSTS"),
    ],
    ids=["gathering rows", "the epilogue", "gathering depth"],
)
def test_no_wide_multiplication_takes_time_from_the_tensor_cores(variant, instruction, tmp_path):
    code = machine_code(variant, tmp_path)
    assert "IMAD.WIDE" not in code[code.index(f" {instruction}.") : code.rindex(f" {instruction}.")]


@pytest.mark.parametrize("variant", [SMALL, variants.ragged_depth(False, 5, 1536, 256, False, False, 0)])
def test_a_warp_has_read_its_tile_before_it_frees_the_slot(variant, tmp_path):
    """A warp waits for a load at the first instruction that uses it."""
    reads = re.findall(r"LDS\.128 R(\d+), \[[^]]*0x38000\](.*?)SYNCS\.ARRIVE", machine_code(variant, tmp_path), re.S)
    assert len(reads) >= 2
    assert all(re.search(rf", R{register}\b", before_arrival) for register, before_arrival in reads)


def test_the_debug_build_compiles():
    image, _ = compiler.compile_kernel(SMALL.file, dict(SMALL.constants) | {"DEBUG": True})
    assert image.startswith(b"\x7fELF")


def test_the_cache_is_filled_by_many_at_once_then_used_and_mended(tmp_path, monkeypatch):
    monkeypatch.setenv("DROPLESS_CACHE", str(tmp_path))
    with ThreadPoolExecutor(4) as threads:
        (image,) = set(threads.map(lambda _: compiler.cubin(SMALL.file, dict(SMALL.constants)), range(4)))
    (stored,) = cache_folder("kernels").iterdir()
    with monkeypatch.context() as patch:
        patch.delattr(compiler, "compile_kernel")
        assert compiler.cubin(SMALL.file, dict(SMALL.constants)) == image
    stored.write_bytes(stored.read_bytes()[:-100])
    assert compiler.cubin(SMALL.file, dict(SMALL.constants)) == image


def test_a_cached_kernel_is_as_readable_as_any_new_file(tmp_path, monkeypatch):
    monkeypatch.setenv("DROPLESS_CACHE", str(tmp_path))
    compiler.cubin(SMALL.file, dict(SMALL.constants))
    (stored,) = cache_folder("kernels").iterdir()
    (tmp_path / "ordinary").touch()
    assert stored.stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def test_a_second_compilation_reports_as_the_first():
    """Where there is a driver, NVRTC would answer from a cache of its own, with no report to check for spills."""
    for _ in range(2):
        assert "bytes spill" in compiler.compile_kernel(SMALL.file, dict(SMALL.constants))[1]


def test_a_cache_that_cannot_be_written_only_gets_a_notice(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DROPLESS_CACHE", str(tmp_path / "file"))
    assert compiler.cubin(SMALL.file, dict(SMALL.constants)).startswith(b"\x7fELF")
    assert "set DROPLESS_CACHE" in caplog.text


@pytest.mark.gpu
@pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")
@pytest.mark.parametrize("place", [("hopper", "cuda", torch.bfloat16)], indirect=True)
def test_triton_takes_over_with_a_notice_when_the_kernels_cannot_be_built(place, monkeypatch, caplog):
    def missing():
        raise compiler.Unavailable("no NVRTC here")

    monkeypatch.setattr(compiler, "_nvrtc", missing)
    inputs, dy = make_case(place, 50, 48, 32, 5, 2)  # widths that no other test loads
    assert_close(output_and_gradients(apply_experts, inputs, dy), expected_results(inputs, dy), place.dtype)
    assert "Triton kernels take over: no NVRTC here" in caplog.text
    caplog.clear()  # in any other test, that notice is a failure


@pytest.mark.gpu
@pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")
@pytest.mark.parametrize("place", [("hopper", "cuda", torch.bfloat16)], indirect=True)
def test_triton_takes_over_with_a_notice_where_32_bits_cannot_number_the_pieces(place, monkeypatch, caplog):
    monkeypatch.setattr("dropless.kernels.hopper.products._MOST_ELEMENTS", 100 * 64)
    monkeypatch.delattr("dropless.kernels.hopper.products.launch")
    inputs, dy = make_case(place, 50, 64, 32, 5, 2)
    assert_close(output_and_gradients(apply_experts, inputs, dy), expected_results(inputs, dy), place.dtype)
    assert "32 GiB or more" in caplog.text
