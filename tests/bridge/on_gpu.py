"""Cases of the backend on a GPU. They also run on the CPU's tensors, which stand-ins for CUDA take for a GPU's."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.bridge.eager import nothing_left_to_pytorch
from tests.bridge.mixed import compiled


class Strided(nn.Module):
    """It has a parameter that is read in place, one that is not aligned, a transposed one, and one on the CPU."""

    def __init__(self, device):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 16, device=device) / 4)
        self.shift = nn.Parameter(torch.randn(9, device=device)[1:])
        self.turned = nn.Parameter(torch.randn(16, 8, device=device).t() / 4)
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("total", torch.zeros(8, device=device))

    def forward(self, x, half, mask, scale):
        y = torch.where(mask, F.linear(x, self.weight * self.turned) + self.shift, 0) * scale * self.gain
        self.total += y.detach().sum(0)
        return y.tanh().t() * 2, half * 2, y > 0, y.exp(), scale + 1


def batch_for_strided(rows, device):
    x, half = torch.randn(16, rows, device=device).t(), torch.randn(rows, 6, device=device).bfloat16()[:, ::2]
    mask = (torch.randn(8, device=device) > -0.5).expand(rows, 8)
    return x.requires_grad_(), half.requires_grad_(), mask, torch.tensor(1.5, requires_grad=True)


def check_types_strides_and_scalars(device, **options):
    """Two forward passes wait at once, and one of them has two backward passes. One output gets no gradient."""
    found = []
    for wrap in lambda x: compiled(x, **options), lambda x: x:
        torch.manual_seed(1)
        net = Strided(device)
        call, batches = wrap(net), [batch_for_strided(5, device) for _ in range(2)]
        with nothing_left_to_pytorch():
            first, second = (call(*batch) for batch in batches)
        first[0].sum().backward(retain_graph=True)
        (second[0].square().sum() + second[1].square().sum() + second[4]).backward()
        (first[0].t() * first[3]).sum().backward()
        gradients = [x.grad for x in (*net.parameters(), *batches[0], *batches[1])]
        found.append([first, second, [y.stride() for y in first], net.total, gradients])
    torch.testing.assert_close(*found, rtol=1e-4, atol=2e-5)


def check_inference_at_several_sizes(device, **options):
    net = nn.Sequential(nn.Linear(8, 16), nn.Tanh()).to(device)
    call = compiled(net, dynamic=True, **options)
    for rows in 3, 40, 5:
        with torch.inference_mode(), nothing_left_to_pytorch():
            x = torch.randn(rows, 8, device=device)
            torch.testing.assert_close(call(x), net(x), rtol=1e-4, atol=2e-5)
        net[0].weight.data = net[0].weight.data * 2  # a new address
