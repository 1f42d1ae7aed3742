"""Small compiled libraries, built as a test needs them."""

import shutil
import subprocess

import pytest


def build(path, source, *flags, compiler="gcc"):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    path.parent.mkdir(parents=True, exist_ok=True)
    code = path.with_name("source.cu" if compiler == "nvcc" else "source.c")
    code.write_text(source)
    options = ["-Xcompiler=-fPIC", "-cudart=none"] if compiler == "nvcc" else ["-fPIC", "-Wl,--no-as-needed"]
    subprocess.run([compiler, "-shared", *options, code, "-o", path, *flags], check=True)
    return path
