"""The command line and the benchmark, on the triton back end."""

import json
import subprocess
import sys
from pathlib import Path

from helpers.harness import needs_tritons_interpreter
from typer.testing import CliRunner

from tilery.cli.main import app


def output_of(line):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_explain_shows_the_source_and_the_ptx(gpu):
    text = output_of(f"explain linear:256x128x64:float16 --backend triton --device {gpu.name} --asm")
    assert "@triton.jit" in text and "tl.dot" in text and "mma" in text.partition(".entry")[2]


def test_bench_checks_and_times_each_layer(gpu):
    report = json.loads(
        output_of(f"bench linear:20x16x16 --backend triton --device {gpu.name} --rounds 1 --profile --json")
    )
    assert report["gpu"] == gpu.model and report["seconds"] > 0
    assert [layer["operators"] for layer in report["layers"]] == [["matmul", "add"]]


def test_run_and_tune(gpu):
    assert "float32[4, 5]" in output_of(f"run matmul:4x5x6 --backend triton --device {gpu.name}")
    assert "1 trials" in output_of(f"tune matmul:16x16x16 --backend triton --device {gpu.name} --trials 1")


def test_the_benchmark_checks_every_suite():
    """On a GPU that is `make bench-gpu` itself, so this one hides it."""
    needs_tritons_interpreter()
    code = "import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''; from benchmarks.gpu import main; main([])"
    text = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True)
    assert text.count("checked ") >= 11 and "nothing is timed" in text
