"""CPU-only torch has no Triton, and pip often puts a torchvision beside it that cannot be imported."""

import subprocess
import sys

SCRIPT = """
import sys
from pathlib import Path
sys.modules.update(triton=None, torchvision=None, timm=None)
from surefoot._cli import main
from surefoot._demo.segmentation import generate_streets
generate_streets(Path("data"), train=2, val=1, size=(32, 32))
main("train fast_scnn --data data --out run --steps 1 --batch-size 2 --device cpu workers=0".split())
"""


def test_the_demos_model_trains_without_triton_or_torchvision(tmp_path):
    finished = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert (tmp_path / "run/model.safetensors").exists()
