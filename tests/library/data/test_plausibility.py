"""Data that is well formed, but whose glitches or padding would set the scale."""

import numpy as np
import pytest
from support import load, save, transitions

from offline_rl.errors import InputError

N = 5000


def log(**changes):
    rng = np.random.default_rng(0)
    arrays = dict(observations=rng.uniform(0, 1000, (N, 2)), actions=rng.uniform(-50, 50, (N, 1)))
    return arrays | dict(rewards=-rng.random(N), timeouts=np.arange(N) % 50 == 49) | changes


@pytest.mark.parametrize(("key", "value"), [("actions", 65535), ("observations", -1e9), ("rewards", 1e9)])
def test_one_glitch_is_named_with_its_row_and_column(key, value):
    arrays = log()
    arrays[key].reshape(N, -1)[77, 0] = value
    with pytest.raises(InputError, match=f"{key} is .* in row 77, column 0"):
        load(dataset=save(**arrays))
    assert load(dataset=save(**arrays), allow_outliers=True)[2]["episodes"] == 100


def test_rare_flags_rare_rewards_and_heavy_tails_load():
    rare, tails = np.arange(N) == 7, np.random.default_rng(0).standard_t(2, N)
    assert load(dataset=save(**log(observations=np.c_[rare, tails], rewards=100 * rare)))[2]["episodes"] == 100


def test_zero_padding_is_refused_and_a_constant_reward_is_not():
    padded = {key: np.concatenate([x, np.zeros_like(x).repeat(9, axis=0)]) for key, x in log().items()}
    with pytest.raises(InputError, match="90% of the rows, from row 5000 on, hold only zeros"):
        load(dataset=save(**padded))
    assert load(dataset=save(**log(rewards=np.full(N, -3))))[2]["mean_return"] == -150


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_sensor_that_varies_only_in_its_last_bit_has_no_say(dtype):
    steady = np.where(np.arange(N) % 2, dtype(0.3), np.nextafter(dtype(0.3), dtype(1)))
    config, data, _ = load(dataset=save(**log(observations=np.c_[np.arange(N, dtype=dtype), steady])))
    assert not transitions(config, data.scale, data.train).observations[:, 1].any()
    deployed = data.scale.stored(config, np.array([[[5, 0.30001]]]))
    assert data.scale.inputs(deployed)[0, 1] == 0
