import re
import subprocess
import sys

import pytest

from moe_dispatch import cli
from tests.support.backends import DEVICE


@pytest.fixture
def command(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["moe-dispatch", *arguments])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return int(stopped.value.code or 0), *capsys.readouterr()

    return call


def test_demo_from_another_folder(tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "moe_dispatch", "demo"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert re.search(f"backend: ({'triton|cutlass_fp8' if DEVICE.type == 'cuda' else 'torch'}), the", result.stdout)
    assert "e4m3" in result.stdout and re.search(r"time: [\d.]+ ms", result.stdout)
    assert 0.01 < float(re.search(r"error: ([\d.]+)", result.stdout)[1]) < 0.07


def test_info(command):
    code, out, _ = command("info")
    assert code == 0 and re.search(r"triton +│ 50", out) and re.search(r"torch +│ 0 +│ yes", out)
    assert "cutlass_fp8 is compiled, not run on hardware, for sm100\n" in out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(("--arch", "cpu"), "such as sm90"), (("--arch", "B200", "--backend", "cutlass_w4a8"), "run on sm100")],
)
def test_build_names_a_mistake(command, arguments, words):
    code, _, err = command("build", *arguments)
    assert code == 2 and words in err


def test_explain_answers_for_a_card_that_is_not_here(command):
    code, out, _ = command("explain", "--device", "A100", "--quant", "fp8", "--tokens", "512", "-k", "2")
    assert code == 0 and "T=512 K=2" in out and "backend: triton" in out and "activations: unquantized" in out


def test_explain_fails_when_nothing_can_run(command):
    code, out, _ = command("explain", "--device", "cpu", "--backend", "triton")
    assert code == 1 and "backend: none" in out and "not on cpu" in out


@pytest.mark.parametrize("mistake", [("--quant", "fp7"), ("--device", "H1000"), ("--backend", "x"), ("-k", "999")])
def test_a_mistake_gets_one_line(command, mistake):
    code, _, err = command("explain", *mistake)
    assert code == 2 and err.startswith("error: ") and mistake[1] in err and err.count("\n") == 1
