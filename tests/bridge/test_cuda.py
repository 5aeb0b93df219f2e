"""The backend on a GPU's tensors, beside eager PyTorch there. Without a GPU, only the last test runs."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import graphc as gc
from graphc.torch import backend
from tests.bridge import on_gpu
from tests.bridge.eager import nothing_left_to_pytorch
from tests.bridge.mixed import Convnet, Transformer, check_regions, check_training, compiled
from tests.helpers import ROOT, environment

pytestmark = pytest.mark.peers
SPIN = 200_000_000  # cycles of the GPU: about 0.1 s


@pytest.fixture
def gpu():
    """The last GPU, which is not the current one if there are several."""
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    yield f"cuda:{torch.cuda.device_count() - 1}"
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_types_strides_and_scalars(gpu):
    on_gpu.check_types_strides_and_scalars(gpu)


@pytest.mark.gpu
def test_inference_at_several_sizes(gpu):
    on_gpu.check_inference_at_several_sizes(gpu, kernels="stock")


@pytest.mark.gpu
@pytest.mark.parametrize(("net", "dtype"), [(Convnet, torch.float16), (Transformer, torch.bfloat16)])
def test_training_under_autocast_with_a_scaler(gpu, net, dtype):
    check_training(net(), dtype, "cuda")


@pytest.mark.gpu
def test_regions_of_autocast(gpu):
    check_regions("cuda", [{"dtype": torch.bfloat16}], kernels="stock")


@pytest.mark.gpu
def test_both_passes_come_after_the_current_streams_work(gpu):
    net, (x, dy) = nn.Linear(64, 64, device=gpu), torch.zeros(2, 32, 64, device=gpu)
    call = compiled(net, kernels="stock")
    for number, stream in enumerate([torch.cuda.current_stream(gpu)] * 2 + [torch.cuda.Stream(gpu)] * 2):
        torch.cuda.synchronize(gpu)
        with torch.cuda.stream(stream), nothing_left_to_pytorch():
            torch.cuda._sleep(SPIN)
            nn.init.constant_(net.weight, number), nn.init.zeros_(net.bias), x.fill_(number)
            y = call(x)
            torch.cuda._sleep(SPIN)
            (gradient,) = torch.autograd.grad(y, net.weight, dy.fill_(number))
            assert (y.unique().tolist(), gradient.unique().tolist()) == ([64 * number**2], [32 * number**2])
        del y  # it holds autograd's node of the weight, which belongs to this stream


@pytest.mark.gpu
def test_ops_that_name_a_device_random_numbers_and_a_bad_index(gpu):
    def moving(table, tokens):
        rows = table[tokens.to(table.device) - 1] + torch.arange(3).to(gpu) + torch.ones(3, device=gpu)
        return rows, rows.sum(0).cpu(), torch.arange(3) * 2, nn.functional.dropout(torch.ones(999, device=gpu))

    call, table, tokens = compiled(moving, kernels="stock"), torch.randn(5, 3, device=gpu), torch.tensor([4, 0])
    with nothing_left_to_pytorch():
        torch.manual_seed(3)
        *results, first = call(table, tokens)
    torch.testing.assert_close(results, list(moving(table, tokens)[:3]))
    torch.cuda.manual_seed_all(3)
    assert torch.equal(call(table, tokens)[3], first) and 400 < (call(table, tokens)[3] != first).sum() < 600
    with pytest.raises(gc.GraphcError, match="out of the range"):
        call(table, tokens + 2)


@pytest.mark.gpu
def test_parameters_on_the_cpu_beside_a_gpu_are_left_to_pytorch(gpu):
    table, tokens = nn.Embedding(5, 3), torch.tensor([4, 0])
    backend._said.clear()
    with pytest.warns(UserWarning, match="has parameters on the CPU"):
        assert torch.equal(compiled(lambda x: table(x).to(gpu))(tokens), table(tokens).to(gpu))


@pytest.mark.skipif(bool(torch.version.cuda), reason="this PyTorch loads the real libraries before the stand-ins")
def test_the_provider_over_stand_ins():
    cases = Path(__file__).with_name("provider_cases.py")
    command = [sys.executable, "-m", "pytest", "--peers", "-q", "--tb=short", "-p", "no:cacheprovider", cases]
    done = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
