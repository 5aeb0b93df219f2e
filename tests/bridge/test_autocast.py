"""The backend under `torch.autocast` on the CPU, beside eager PyTorch. test_cuda.py has the same for a GPU."""

import pytest
import torch
from torch.nn import functional as F

from tests.bridge.eager import nothing_left_to_pytorch
from tests.bridge.mixed import Convnet, Transformer, assert_within_rounding, check_regions, check_training, compiled

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("quick_compiler")]


@pytest.mark.parametrize(("dtype", "kernels"), [(torch.bfloat16, "auto"), (torch.float16, "stock")], ids=str)
@pytest.mark.parametrize("net", [Convnet, Transformer])
def test_training_with_a_scaler(net, dtype, kernels):
    check_training(net(), dtype, "cpu", kernels=kernels)


def test_regions_inside_the_function_and_another_type_outside():
    check_regions("cpu", [{"dtype": torch.bfloat16}, {"dtype": torch.float16}, {"enabled": False}], kernels="stock")


def test_a_region_holds_across_a_graph_break():
    def broken(x):
        with torch.autocast("cpu"):
            first = x @ x
            torch._dynamo.graph_break()
            second = first @ x
        return first, second, x @ x

    x = torch.eye(3) * (1 + 2**-10)
    with nothing_left_to_pytorch():
        torch.testing.assert_close(compiled(broken, kernels="stock")(x), broken(x), rtol=0, atol=0)
    assert not torch.is_autocast_enabled("cpu")


def test_a_graph_that_is_refused_inside_a_region_leaves_autocast_as_it_was():
    def refused(x):
        with torch.autocast("cpu"):
            return x @ x * x.storage_offset(), torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    with pytest.warns(UserWarning, match="graphc leaves"):
        assert compiled(refused)(torch.ones(2, 2))[0].dtype is torch.bfloat16
    assert not torch.is_autocast_enabled("cpu")
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)


def test_operands_are_rounded_and_widened_where_eager_does_it():
    def ops(x, half):
        mask = (x[0, 0, :, :1] * 0 + torch.arange(4.0) + 1024).expand(4, 4)  # in bf16, its numbers are equal
        return {
            "attention": F.scaled_dot_product_attention(x, half, x, mask),
            "convolution": F.conv2d(half, x[:, :, :1, :1], padding="same"),
            "pooling": F.avg_pool3d(half, 2),
            "joined": torch.cat([x, half]),
            "product": half.prod(3),
            "loss": F.mse_loss(half, x),
        }

    x, half = torch.randn(2, 2, 4, 4), torch.randn(2, 2, 4, 4).bfloat16()
    with nothing_left_to_pytorch(), torch.autocast("cpu"):
        actual, expected = compiled(ops, kernels="stock")(x, half), ops(x, half)
    for key, y in expected.items():
        assert_within_rounding({key: actual[key]}, {key: y}, y.dtype)


def test_a_norm_of_16_bits_does_not_round_its_weights():
    def norms(x, scale, shift):
        return (
            F.batch_norm(x, None, None, scale, shift, True),
            F.instance_norm(x, weight=scale, bias=shift),
            F.group_norm(x, 1, scale, shift),
            F.layer_norm(x, [2], scale, shift),
        )

    x = torch.tensor([100.0, -100]).repeat(2, 2, 1).bfloat16()  # normalized, it is 1 and -1
    scale, shift = torch.full((2,), 1 + 2**-10), torch.full((2,), -1.0)
    with nothing_left_to_pytorch():
        for y in compiled(norms, kernels="stock")(x, scale, shift):
            assert y.dtype is torch.bfloat16 and y[0, 0].tolist() == [2**-10, -2]
