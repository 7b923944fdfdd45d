"""Tensor-core matmuls against NumPy."""

import numpy as np
import pytest

import quant_peft
from helpers.environment import ALL_CHIPS, CHIPS, list_kernels
from helpers.handwritten import BF16, F16, F32, element, seeds
from helpers.int_dense import Layer
from helpers.reference import in_groups, round_q8

SCHEMES = [
    "int4",
    "int8",
    "q4_0",
    "int4:group=128",
    "int4:group=16",
    "int4:group=20",
    "int4:group=192:scale=f16",
    "int4:group=256",
    "int8:group=64:scale=bf16",
    "int8:group=3",
]


@pytest.mark.parametrize("seed", seeds(24, 600))
def test_random_matmuls(build, seed):
    rng = np.random.default_rng(seed)
    rows = int(rng.choice([1, 3, 8, 9, 16, 20, 33, 64, 70, 130]))
    depth = int(rng.choice([1, 7, 64, 128, 200, 576, 1000]))
    columns = int(rng.choice([1, 6, 16, 33, 64, 132, 272]))
    layer = Layer(rng, SCHEMES[seed % len(SCHEMES)], depth, columns)
    x = rng.standard_normal((rows, depth)).astype(rng.choice([F16, BF16, F32]))
    stored = layer.weights if seed % 7 else {}
    model = build(
        layer.write(rows, x.dtype),
        stored,
        chip=[*ALL_CHIPS, "sm_90a", "sm_90a"][seed % 7 - seed // 7 % 2],
    )
    layer.check(model({"x": x} | ({} if stored else layer.weights)), x)


@pytest.mark.parametrize("chip", CHIPS)
def test_one_file_serves_any_rows(build, chip):
    rng = np.random.default_rng(0)
    layer = Layer(rng, "int4:group=128", 1024, 80)
    model = build(layer.write("?", F16), layer.weights, chip=chip)
    kernels = list_kernels(model.path)
    assert "matmul_direct" in kernels and ("matmul_wgmma" in kernels) == (chip == "sm_90a")
    for rows in 0, 1, 3, 8, 9, 17, 64, 65, 140:
        x = rng.standard_normal((rows, 1024)).astype(F16)
        first = model(x=x)
        layer.check(first, x)
        # The emulator changes the order of blocks between launches.
        for _ in range(2):
            np.testing.assert_array_equal(model(x=x), first)


@pytest.mark.parametrize(
    "tile",
    [
        "mma 1 1 1 8 1 1 2 1",
        "mma 1 1 1 128 2 2 3 64",
        "wgmma 1 1 1 8 4 2 4 9",
        "wgmma 1 1 1 64 8 2 7 1",
    ],
)
def test_any_tile_gives_the_product(build, tmp_path, tile):
    rng, table = np.random.default_rng(0), tmp_path / "tiles"
    table.write_bytes(f"\ufeff# typed by hand\r\nsm_90a\t{tile}\r\n".encode())
    layer, x = Layer(rng, "int4:group=64", 1200, 260), rng.standard_normal((70, 1200)).astype(BF16)
    model = build(layer.write(70, BF16), layer.weights, chip="sm_90a", flags=[f"--tiles={table}"])
    assert f"matmul_{tile.split()[0]}" in list_kernels(model.path)
    layer.check(model(x=x), x)


@pytest.mark.parametrize("tile", ["mma 1 1 1 8 2 1 3 1", "wgmma 1 1 1 64 8 1 3 1"])
@pytest.mark.parametrize("scheme", ["int4", "int4:group=128"])
def test_blocks_take_many_tiles_in_turn(build, tmp_path, tile, scheme):
    """There are more tiles than Hopper has processors, and some are ragged."""
    rng, table = np.random.default_rng(0), tmp_path / "tiles"
    table.write_text(f"sm_90a {tile}")
    rows, columns = (70, 500) if tile.startswith("mma") else (2100, 520)
    layer, x = Layer(rng, scheme, 136, columns), rng.standard_normal((rows, 136)).astype(F16)
    model = build(layer.write(rows, F16), layer.weights, chip="sm_90a", flags=[f"--tiles={table}"])
    layer.check(model(x=x), x)


@pytest.mark.parametrize("chip", CHIPS)
def test_f32_activations_keep_every_bit(build, chip):
    rng = np.random.default_rng(0)
    layer = Layer(rng, "int8", 40, 40)
    layer.weights = {
        "q": np.eye(40, dtype=np.int8),
        "s": np.ones((1, 40), F32),
        "b": np.zeros(40, F32),
    }
    x = (rng.standard_normal((40, 40)) * np.logspace(-25, 37, 40)[:, None]).astype(F32)
    x[0, 0] = np.finfo(F32).max
    np.testing.assert_array_equal(build(layer.write(40, F32), layer.weights, chip=chip)(x=x), x)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_activations_are_rounded_on_request(build, dtype):
    rng = np.random.default_rng(0)
    layer, x = Layer(rng, "int4", 300, 20), rng.standard_normal((2, 300), F32)
    model = build(layer.write(2, F32), layer.weights, chip="sm_80", activations=element(dtype))
    layer.check(model(x=x), x.astype(dtype))


@pytest.mark.parametrize(
    ("rows", "scheme", "chip"),
    [
        (5, "q4_0", "sm_80"),
        (1, "q4_1", "sm_90a"),
        (20, "int4:group=64:asym", "sm_89"),
        (70, "int8", "sm_90a"),
        (9, "int8:asym", "sm_80"),
    ],
)
def test_int8_activations(build, rows, scheme, chip):
    rng = np.random.default_rng(0)
    layer, x = Layer(rng, scheme, 320, 20), rng.standard_normal((rows, 320), F32)
    model = build(layer.write(rows, F32, "int8_activations"), layer.weights, chip=chip)
    assert (b"s32.s8.s8.s32" in model.path.read_bytes()) == (scheme != "int8:asym")
    layer.check(model(x=x), in_groups(x, [1], 32, round_q8))


@pytest.mark.full
def test_the_last_wave_is_split_and_other_warps_finish_tiles(build, tmp_path):
    rng, table = np.random.default_rng(0), tmp_path / "tiles"
    table.write_text("sm_90a wgmma 1 1 1 128 8 1 3 1")
    layer, x = Layer(rng, "int4", 12 * 128, 134 * 128), rng.standard_normal((1, 1536)).astype(F16)
    model = build(layer.write("?", F16), layer.weights, chip="sm_90a", flags=[f"--tiles={table}"])
    layer.check(model(x=(rows := x.repeat(65, 0) * np.arange(65, dtype=F16)[:, None])), rows)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("sm_80 mma 1 2 3", "tiles:1:1: error: expected sm_80, .* mma or wgmma, and 8"),
        ("sm_80 direct 1 1 1 8 32 1 2 1", "a direct tile has at most"),
        ("\nsm_80 mma 1 1 1 8 4 1 0 1", "tiles:2:1: error: '0' is no positive"),
        ("sm_80 mma 1 1 1 24 4 1 2 1", "needs 8, 16, 32, 64 or 128 rows"),
        ("sm_80 mma 1 1 1 8 3 1 2 1", "needs 1, 2, 4 or 8 warps"),
        ("sm_80 mma 1 1 1 8 4 1 1 1", "needs 2 to 16 buffers"),
        ("sm_80 wgmma 1 1 1 8 4 1 4 1", "wgmma needs a chip that has it"),
        ("sm_90a mma 1 1 1 8 4 1 3 1", "has no tile for sm_80"),
        (None, "cannot open"),
    ],
)
def test_bad_tables(build, tmp_path, table, message):
    if table:
        (tmp_path / "tiles").write_text(table)
    text = Layer(np.random.default_rng(0), "int4", 8, 8).write(1, F16)
    with pytest.raises(quant_peft.CompileError, match=message):
        build(text, chip="sm_80", flags=[f"--tiles={tmp_path / 'tiles'}"])
