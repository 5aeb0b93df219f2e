"""Where PyTorch refuses a negative index, so do a program and a portable file."""

import numpy as np
import pytest

import graphc as gc
from tests.helpers import assert_close, run_stock

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("quick_compiler")]

# Each takes a [5, 5] tensor and two indices.
CALLS = {
    "embedding": lambda f, x, i: f.embedding(i, x),
    "embedding_bag": lambda f, x, i: f.embedding_bag(i[None], x),
    "index_select": lambda f, x, i: x.index_select(1, i),
    "gather": lambda f, x, i: x.gather(0, i[None]),
    "scatter": lambda f, x, i: x.scatter(0, i[None], 7.0),
    "scatter_add": lambda f, x, i: x[:, :2].scatter_add(0, i[None], x[:1, :2]),
    "index_add": lambda f, x, i: x.index_add(0, i, x[:2]),
    "index_copy": lambda f, x, i: x.index_copy(0, i, x[:2]),
    "one_hot": lambda f, x, i: f.one_hot(i, 5) * x[:2],
    "nll_loss": lambda f, x, i: f.nll_loss(x[:2], i),
    "max_unpool": lambda f, x, i: f.max_unpool1d(x[None, :1, :2], i[None, None], 2, output_size=[5]),
    "take": lambda f, x, i: x.take(i),
    "take_along_dim": lambda f, x, i: x.take_along_dim(i[:, None], 0),
    "index_fill": lambda f, x, i: x.index_fill(0, i, 3.0),
    "index": lambda f, x, i: x[i],
}


@pytest.mark.parametrize("name", CALLS)
def test_an_index_is_refused_where_pytorch_refuses_it(name, tmp_path):
    import torch

    class Net(torch.nn.Module):
        def forward(self, x, i):
            return CALLS[name](torch.nn.functional, x, i)

    x, path = torch.arange(25.0).reshape(5, 5), tmp_path / "net.onnx"
    model = gc.from_torch(Net(), [x, torch.tensor([1, 0])], dynamic={})
    gc.export(model, path)
    program = gc.compile(model)
    for indices in [3, 0], [0, -2], [5, 1]:
        feeds = {"x": x.numpy(), "i": np.array(indices)}
        try:
            expected = Net()(x, torch.tensor(indices)).numpy()
        except (IndexError, RuntimeError):
            with pytest.raises(gc.GraphcError, match=r"range|bounds|invalid ind"):
                program.run(feeds)
            with pytest.raises(Exception, match=r"range|bounds|invalid ind"):
                run_stock(path, feeds)
        else:
            assert_close(program.run(feeds)["output"], expected)
            assert_close(run_stock(path, feeds)["output"], expected)
