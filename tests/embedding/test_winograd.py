import pytest
import torch
from torch.nn import functional

from toolkit.embedding.kernels.winograd import Winograd


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 7, 7), (2, 13, 6), (5, 56, 56)])
def test_it_equals_the_direct_convolution(shape):
    torch.manual_seed(0)
    x = torch.randn(*shape, 8).permute(0, 3, 1, 2)
    weight, bias = torch.randn(5, 8, 3, 3), torch.randn(5)
    expected = functional.conv2d(x, weight, bias, padding=1)
    assert (Winograd(weight, bias)(x) - expected).norm() < 1e-5 * expected.norm()

    plus = torch.randn_like(expected)
    expected = plus + functional.conv2d(x, weight, padding=1)
    assert Winograd(weight)(x, plus) is plus
    assert (plus - expected).norm() < 1e-5 * expected.norm()
