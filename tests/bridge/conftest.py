"""These tests import PyTorch at their top, so they are collected only with --peers."""

import pytest


def pytest_ignore_collect(config):
    return not config.getoption("--peers") or None


@pytest.fixture(autouse=True)
def fresh_pytorch():
    import torch

    torch.manual_seed(0)
    torch.compiler.reset()
