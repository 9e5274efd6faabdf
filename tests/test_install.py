import shutil
import subprocess
import sys
import zipfile

from support import ROOT


def test_a_wheel_runs_from_another_folder_with_its_logs(tmp_path):
    hidden = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    source, site = shutil.copytree(ROOT, tmp_path / "source", True, hidden), tmp_path / "site"
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    shutil.rmtree(source)
    assert [path.name for path in site.iterdir() if "-" not in path.name] == ["tirsched"]
    command = [sys.executable, "-m", "tirsched", "info"]
    info = subprocess.run(command, cwd=site, check=True, capture_output=True, text=True).stdout
    assert all(str(site / "tirsched" / "tuning_logs" / gpu) in info for gpu in ("h100", "a100"))
