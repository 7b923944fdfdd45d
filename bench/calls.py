"""What a call of `quant_peft.compile`'s result costs, on a model that does next to nothing."""

import re
from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np
import torch

import quant_peft
from timing import Row, time_interleaved

LIMIT_MICROSECONDS = 20.0


def run(only: re.Pattern[str]) -> Iterator[Row]:
    x = np.arange(8, dtype=np.float32)
    model = quant_peft.compile(jnp.negative, x)
    for name, array in {"numpy": x, "torch": torch.tensor(x), "jax": jnp.asarray(x)}.items():
        if only.search(case := f"call-{name}"):
            np.testing.assert_array_equal(model(array), -x)
            cost = time_interleaved([partial(model, array)])[0] * 1e6
            ratio = LIMIT_MICROSECONDS / cost
            yield Row(case, "us", cost, LIMIT_MICROSECONDS, "the limit", ratio, 1.0)
