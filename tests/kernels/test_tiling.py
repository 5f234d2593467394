import pytest

from pronk_engine.runner.buckets import DECODE_TOKENS, LONG_TOKENS, SHORT_TOKENS
from pronk_kernels.gemm.tiling import H20_SMS, WIDE, tile_dense, tile_experts, tile_fp4_experts

WARM_UP = (*DECODE_TOKENS, *SHORT_TOKENS, *LONG_TOKENS, 16384)


def glm(tokens, width=512, sms=132):
    return tile_experts(9 * tokens, 289, width, (4096, width), sms)


@pytest.mark.parametrize("sms", [H20_SMS, 114, 132])
def test_warm_up_meets_every_tiling_that_a_batch_can_get(sms):
    choosers = [lambda tokens, width=width: glm(tokens, width, sms) for width in (256, 512, 2048)]
    choosers += [lambda tokens: tile_experts(8 * tokens, 32, 512, (2048, 1024), sms)]  # Granite
    choosers += [lambda tokens, w=w: tile_experts(5 * tokens, 129, w, (6144, w), sms, True) for w in (384, 768)]
    choosers += [lambda tokens, n=n: tile_fp4_experts(6 * tokens, n, (4096, 512)) for n in (256, 384)]
    choosers += [lambda tokens, n=n: tile_dense(tokens, n, 6144, sms, True) for n in range(128, 8192, 384)]
    choosers += [lambda tokens, n=n: tile_dense(tokens, n, 12288, sms) for n in range(256, 8192, 384)]
    choosers += [lambda tokens, n=n: tile_dense(tokens, n, 4096, sms) for n in range(128, 8192, 384)]

    for choose in choosers:
        assert {choose(tokens) for tokens in (*range(1, 300), *range(300, 16385, 16))} <= {
            choose(tokens) for tokens in WARM_UP
        }


@pytest.mark.parametrize("steps", [1, 2, 3, 6, 12, 56])
def test_stages_divide_k(steps):
    tilings = [tile_dense(rows, 4096, 128 * steps, 132) for rows in WARM_UP]
    tilings += [t for tokens in WARM_UP for t in tile_experts(tokens, 64, 128, (128 * steps,) * 2, 132)[:2]]
    tilings += [t for tokens in WARM_UP for t in tile_fp4_experts(tokens, 64, (128 * steps,) * 2)[:2]]

    assert all(steps % (tiling.depth * tiling.splits) == 0 for tiling in tilings)


def test_wide_tiles_need_rows_enough_and_tiles_enough_for_the_device():
    assert glm(256).first == WIDE
    assert glm(256, width=128).first.swapped
    assert glm(256, sms=H20_SMS).first.swapped
    assert glm(2048, sms=H20_SMS).first == WIDE


def test_k_is_split_only_when_sms_would_be_idle():
    assert [glm(1, width).first.splits for width in (256, 512)] == [2, 1]
    assert glm(1, 256, H20_SMS).first.splits == 1
