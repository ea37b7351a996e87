"""The functions that targets compute with fits of their own."""

import math

import numpy as np
import pytest

from tests.support import Case


@pytest.mark.parametrize("arch", ["cpu", "ascend:a2"])
def test_erf_is_accurate_near_zero_and_near_one(arch):
    special = [0, 1, -1, 1e-30, 1e30, np.inf, -np.inf, np.nan]
    x = np.float32([*np.linspace(-5, 5, 2040), *special])
    with Case("(float[2048] x) => (float[2048] y) { y = Erf(x) }").build(arch=arch).load() as model:
        y = model.run({"x": x})["y"]
    exact = np.array([math.erf(each) for each in x])
    np.testing.assert_allclose(y, exact, rtol=3e-7)
    np.testing.assert_allclose(y[abs(x) > 2], exact[abs(x) > 2], rtol=1e-7)
