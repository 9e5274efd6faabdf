import os
import shutil
import subprocess
import sys
import zipfile

from support import ROOT

FOLDERS = ("schedules", "tir_kernels", "tuning_logs")


def test_a_wheel_from_a_zip_archive_is_whole_and_runs_from_another_folder(tmp_path):
    hidden = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    source, site = shutil.copytree(ROOT, tmp_path / "source", True, hidden), tmp_path / "site"
    wanted = {
        os.path.relpath(os.path.join(folder, name), source)
        for folder, _, names in os.walk(source / "tirsched", followlinks=True)
        for name in names
    }
    for name in FOLDERS:  # pip unpacks a link in a zip file as a file that holds its target
        (source / "tirsched" / name).unlink()
        (source / "tirsched" / name).write_text(f"../{name}")
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if "-info/" not in name} == wanted
        wheel.extractall(site)
    shutil.rmtree(source)
    command = [sys.executable, "-m", "tirsched", "info"]
    info = subprocess.run(command, cwd=site, check=True, capture_output=True, text=True).stdout
    assert all(str(site / "tirsched" / "tuning_logs" / gpu) in info for gpu in ("h100", "a100"))
