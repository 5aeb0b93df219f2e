"""onnxruntime's real CUDA provider, over stand-ins for NVIDIA's libraries.

Those must be the first that their process loads, so the cases are in provider_cases.py and run in a new one.
"""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, environment


@pytest.mark.peers
def test_the_provider_over_stand_ins():
    cases = Path(__file__).with_name("provider_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", cases]
    done = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
