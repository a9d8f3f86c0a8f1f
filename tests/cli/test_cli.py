"""Tests every command but `tune`."""

import ast
import itertools
import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

import moe_dispatch
from moe_dispatch import cli
from moe_dispatch.cli import measure, options, workload
from moe_dispatch.cli.options import find_workload
from moe_dispatch.cli.presets import PRESETS
from moe_dispatch.quant.schemes import SCHEMES
from moe_dispatch_backends.reference import TorchBackend
from tests.support.backends import DEVICE

CPU = torch.device("cpu")
SMALL = ("--experts", "4", "-k", "2", "--hidden", "64", "--intermediate", "32", "--device", "cpu")


class Plugin(TorchBackend):
    """Runs the reference, and then `after(call)`."""

    def __init__(self, name, after=lambda call: None, priority=10, **declared):
        self.name, self.after, self.priority = name, after, priority
        self.capabilities = replace(self.capabilities, **declared)

    def run(self, prepared, call):
        super().run(prepared, call)
        self.after(call)


def crash_beyond_one_token(call):
    if call.problem.tokens > 1:
        raise KeyError("[/boom]")


@pytest.fixture
def command(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["moe-dispatch", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return int(stopped.value.code or 0), *capsys.readouterr()

    return call


@pytest.fixture
def as_json(command):
    def call(*arguments):
        code, out, _ = command(*arguments, "--json")
        return code, json.loads(out)

    return call


@pytest.fixture
def fixed_clock(monkeypatch):
    """Makes whatever is timed take a millisecond, and measures the limits on 4 KiB and 8 x 8 matrices."""
    monkeypatch.setattr(measure, "elapsed_us", lambda work, device: (work(), 1000.0)[1])
    monkeypatch.setattr(measure, "COPY_BYTES", {"cpu": 4096})
    monkeypatch.setattr(measure, "GEMM_SIDE", {"cpu": 8})


@pytest.fixture
def checkpoint(tmp_path):
    """Writes layer 1 of an fp8 model with E=4, K=2, H=128 and I=256."""
    tensors = {}
    for expert, name in itertools.product(range(4), ("gate_proj", "up_proj", "down_proj")):
        rows, columns = (128, 256) if name == "down_proj" else (256, 128)
        module = f"model.layers.1.mlp.experts.{expert}.{name}"
        tensors[f"{module}.weight"] = torch.randn(rows, columns).to(torch.float8_e4m3fn)
        tensors[f"{module}.weight_scale_inv"] = torch.rand(rows // 128, columns // 128) / 10
    save_file(tensors, tmp_path / "model.safetensors")
    config = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def sizes_of(layer):
    return tuple(layer[key] for key in ("experts", "k", "hidden", "intermediate", "quant"))


def test_demo_from_another_folder(tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "moe_dispatch", "demo"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert re.search(f"backend: ({'triton|cutlass_fp8' if DEVICE.type == 'cuda' else 'torch'}), the", result.stdout)
    assert re.match(r"ran 64 tokens through a layer in [\d.]+ ms", result.stdout) and "\nnot " not in result.stdout
    assert 0.01 < float(re.search(r"error: ([\d.]+)", result.stdout)[1]) < 0.07


def test_info(command):
    code, out, _ = command("info")
    assert code == 0 and re.search(r"triton +50", out) and re.search(r"torch +0 +yes", out)
    mark = re.search(r"^(\*+) compiled, not run on hardware$", out, re.MULTILINE)[1]
    assert re.search(rf"cutlass_fp8 .* sm90 sm100{re.escape(mark)} ", out) and "runs on" not in out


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


@pytest.mark.parametrize(
    ("name", "architecture"),
    [("T4", "sm75"), ("a10", "sm86"), ("L40", "sm89"), ("MI300X", "rocm"), ("gfx942", "rocm"), ("DGX Spark", "sm121")],
)
def test_common_cards_are_known(as_json, name, architecture):
    code, report = as_json("explain", "--device", name)
    assert (code, report["device"]["architecture"], report["device"]["described"]) == (0, architecture, True)


def test_explain_fails_when_nothing_can_run(command):
    code, out, _ = command("explain", "--device", "cpu", "--backend", "triton")
    assert code == 1 and "backend: none" in out and "not on cpu" in out


@pytest.mark.parametrize("mistake", [("--quant", "fp7"), ("--device", "H1000"), ("--backend", "x"), ("-k", "999")])
def test_a_mistake_gets_one_line(command, mistake):
    code, _, err = command("explain", *mistake)
    assert code == 2 and err.startswith("error: ") and mistake[1] in err and err.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("explain deepsek-v3", "did you mean deepseek-v3"),
        ("explain mixtral", "did you mean mixtral-8x7b or mixtral-8x22b?"),
        ("explain --device H1000", "error: unknown device 'H1000'"),
        ("explain --quant nvfp", "did you mean nvfp4?"),
        ("explain --quant int4", "did you mean w4a16?"),
        ("explain --quant AWQ", "did you mean w4a16?"),
        ("explain --quant fp8_w8a8", "did you mean fp8?"),
        ("explain --quant bf16", "did you mean none?"),
        ("explain ./model", "folder or hub name, add --layer"),
        ("explain org/model --revision main", "and --layer"),
        ("explain ./no/such --layer 0", "there is no folder ./no/such"),
        ("explain --layer 0", "a checkpoint needs its folder"),
        ("explain qwen3-30b --tp 5", "must divide the layer's I=768"),
        ("explain mixtral-8x7b --ep 9", "at most the layer's 8 experts"),
        ("explain qwen3-30b --shared", "qwen3-30b has none"),
        ("explain --calibrate", "--calibrate needs --quant"),
        ("parity --backend trition", "must name installed backends"),
        ("parity --tokens 0", "--tokens must be"),
        ("bench --tokens 1,x", "--tokens must be"),
        ("bench --device H100", "ask `explain`"),
        ("bench --device meta", "must be cpu or cuda"),
        ("bench --experts 65536 --hidden 1048576", "the layer needs 294,"),
        ("bench granite-3.1-1b --tokens 2000000000", "give fewer --tokens"),
        ("parity granite-3.1-1b --tokens 2000000000 --backend torch", "give fewer --tokens"),
    ],
)
def test_a_mistake_is_named_before_any_work(command, arguments, words):
    code, out, err = command(*arguments.split(), "--json")
    assert (code, out) == (2, "") and words in err and err.count("\n") == 1


@pytest.mark.parametrize("name", ["parity", "bench"])
def test_running_out_of_memory_is_no_crash_of_the_backend(command, install, fixed_clock, name):
    install(TorchBackend(), Plugin("greedy", lambda call: torch.empty(1 << 60, dtype=torch.uint8)))
    code, out, err = command(name, *SMALL, "--tokens", "1")
    assert (code, out) == (2, "") and "error: out of memory" in err


def test_a_container_limits_the_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(measure, "CONTAINER_LIMIT", limit := tmp_path / "memory.max")
    limit.write_text("max\n")
    assert measure.free_bytes(CPU) > 1 << 20
    limit.write_text("1048576\n")
    assert measure.free_bytes(CPU) == 1 << 20


@pytest.mark.parametrize(
    ("arguments", "sizes"),
    [
        ("", (128, 8, 2048, 768, None)),
        ("mixtral-8x7b --tp 2", (8, 2, 4096, 7168, None)),
        ("mixtral-8x7b --ep 8", (1, 1, 4096, 14336, None)),
        ("qwen3-235b --tp 4 --quant fp8", (128, 8, 4096, 384, "fp8")),
        ("deepseek-v3 --tp 8 --experts 257 -k 9", (257, 9, 7168, 256, "fp8")),
        ("deepseek-v3 --ep 8 --quant w4a8", (32, 8, 7168, 2048, "w4a8")),
        ("DeepSeek-R1 --ep 3 --quant none", (86, 8, 7168, 2048, None)),
        ("kimi-k2.5 --tp 8", (384, 8, 7168, 256, "w4a16")),
    ],
)
def test_naming_a_layer(as_json, arguments, sizes):
    code, report = as_json("explain", *arguments.split(), "--device", "H100")
    assert code == 0 and sizes_of(report["layer"]) == sizes and report["device"]["described"]


def test_calibrating_opens_the_way_to_flashinfer(as_json):
    layer = ("explain", "qwen3-30b", "--quant", "nvfp4", "--device", "B200")
    assert "input_scales" in as_json(*layer)[1]["rejected"]["flashinfer_fp4"]
    assert as_json(*layer, "--calibrate")[1]["backend"] == "flashinfer_fp4"


def test_the_presets_are_listed(command, as_json):
    lines = command("presets")[1].splitlines()
    assert [line.split()[0] for line in lines[1:-1]] == list(PRESETS) and max(map(len, lines)) <= 80
    listed = {preset["name"]: preset for preset in as_json("presets")[1]["presets"]}
    assert sizes_of(listed["gpt-oss-20b"]) == (32, 4, 2880, 2880, "mxfp4")
    assert listed["nemotron-3-nano"]["weight_bytes"] == 130 * 2 * 2688 * 1856 * 2


@pytest.mark.parametrize("model", PRESETS)
def test_a_narrow_copy_of_each_preset_is_what_was_explained_and_runs(model):
    layer = find_workload(
        model, experts=PRESETS[model].k, hidden=64, intermediate=32, shared=bool(PRESETS[model].shared)
    )
    weights, (hidden, topk) = layer.make(CPU), layer.batch(2, CPU)
    real = moe_dispatch.explain(weights, tokens=2, k=layer.k)
    assert real.problem == layer.explain(2, CPU).problem
    assert ("weight_on_input" in real.problem.features) == model.startswith("llama-4")
    assert 0.01 < moe_dispatch.run(hidden, weights, topk).float().std() < 10


@pytest.mark.parametrize("quant", SCHEMES)
def test_random_weights_are_made_expert_by_expert(monkeypatch, quant):
    made, quantize = [], workload.quantize
    monkeypatch.setattr(workload, "quantize", lambda values, to: made.append(values.numel()) or quantize(values, to))
    weights = workload.Shape(5, 2, 128, 128, quant).workload("").make(CPU)
    assert max(made) <= 128 * 256 and weights.scheme(None).name == quant
    for matrices in (weights.dequantize().w13, weights.dequantize().w2):
        assert torch.allclose(matrices.float().std((1, 2)), torch.tensor(128**-0.5), rtol=0.1)
        assert len(matrices.unique(dim=0)) == 5


def test_a_checkpoint_is_explained_without_copying_its_weights(as_json, checkpoint, monkeypatch):
    devices = []
    spy = lambda *given, **more: devices.append(more["device"].type) or moe_dispatch.load(*given, **more)  # noqa: E731
    monkeypatch.setattr(options, "load", spy)
    code, report = as_json("explain", checkpoint, "--layer", 1, "--device", "sm90", "--tokens", 4096)
    assert (code, report["backend"], set(devices)) == (0, "cutlass_fp8", {"meta"})
    assert sizes_of(report["layer"]) == (4, 2, 128, 256, "fp8")


def test_a_hub_name_is_read_at_its_revision(as_json, checkpoint, monkeypatch):
    asked = []

    def download(name, file, revision):
        asked.append((name, revision))
        return checkpoint / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    code, report = as_json("explain", "org/model", "--layer", 1, "--revision", "v2")
    assert code == 0 and sizes_of(report["layer"]) == (4, 2, 128, 256, "fp8")
    assert set(asked) == {("org/model", "v2")}


def test_a_share_of_a_checkpoint_holds_its_values(checkpoint):
    share = find_workload(str(checkpoint), layer=1, tp=2, ep=2).make(CPU)
    assert share.expert_map is None
    assert torch.equal(share.dequantize().w2, moe_dispatch.load(checkpoint, 1).dequantize().w2[:2, :, :128])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--layer 2", "there is no layer 2"),
        ("--layer 1 --hidden 64", "--hidden can't be given with a checkpoint"),
        ("--layer 1 --quant w4a8", "the checkpoint is e4m3"),
        ("--layer 1 --quant none", "the checkpoint is e4m3"),
        ("--layer 1 --tp 4", "leaves I=64"),
    ],
)
def test_a_mistake_about_a_checkpoint(command, checkpoint, arguments, words):
    code, _, err = command("explain", checkpoint, *arguments.split())
    assert code == 2 and words in err


def test_parity_passes_a_right_backend(command, as_json, install, checkpoint):
    install(TorchBackend(), Plugin("right"), Plugin("elsewhere", architectures=["sm90"]))
    code, report = as_json("parity", checkpoint, "--layer", 1, "--tokens", "1,5", "--device", "cpu")
    assert (code, report["passed"], list(report["declined"])) == (0, True, ["elsewhere", "torch"])
    assert [(result["tokens"], result["backend"]) for result in report["results"]] == [(1, "right"), (5, "right")]
    assert all(0 < result["error"] < result["tolerance"] for result in report["results"])
    assert command("parity", *SMALL)[1].endswith("passed: right\n")


@pytest.mark.parametrize("factor", [1.05, torch.nan])
def test_parity_fails_on_one_wrong_row(command, as_json, install, factor):
    install(TorchBackend(), Plugin("right"), Plugin("wrong", lambda call: call.out[-1].mul_(factor)))
    code, report = as_json("parity", *SMALL, "--tokens", 9)
    assert (code, report["passed"]) == (1, False)
    assert {result["backend"]: result["wrong_rows"] for result in report["results"]} == {"right": 0, "wrong": 1}
    code, out, _ = command("parity", *SMALL, "--tokens", 9)
    assert code == 1 and "1 of 9 rows differ" in out and out.endswith("failed: wrong differs from the reference\n")


def test_parity_fails_on_a_bias_that_is_within_the_distance(as_json, install):
    install(TorchBackend(), Plugin("biased", lambda call: call.out.mul_(1.03)))
    code, report = as_json("parity", "--experts", 8, "--quant", "fp8", "--tokens", 16, "--device", "cpu")
    assert (code, report["results"][0]["wrong_rows"]) == (1, 16)


def test_parity_with_only_the_reference_says_so(command):
    code, out, _ = command("parity", *SMALL)
    assert code == 1 and "nothing to compare: only torch" in out and "failed" not in out


@pytest.mark.parametrize("arguments", [(), ("--backend", "elsewhere"), ("--backend", "elsewhere,torch")])
def test_parity_fails_unless_it_compared_what_was_asked(as_json, install, arguments):
    install(TorchBackend(), Plugin("elsewhere", architectures=["sm90"]))
    code, report = as_json("parity", *SMALL, "--tokens", 1, *arguments)
    assert (code, report["passed"]) == (1, False) and "not on cpu" in report["declined"]["elsewhere"]


@pytest.mark.parametrize("name", ["parity", "bench"])
def test_a_crash_fails_the_command_and_the_others_go_on(command, as_json, install, fixed_clock, name):
    install(TorchBackend(), Plugin("fragile", crash_beyond_one_token, priority=20), Plugin("right"))
    arguments = (name, *SMALL, "--tokens", "1,2,3", "--backend", "fragile,right")
    code, report = as_json(*arguments)
    assert (code, report["crashed"]) == (1, {"fragile": "at T=2: KeyError: '[/boom]'"})
    ran = [(result["tokens"], result["backend"]) for result in report["results"]]
    assert ran == [(1, "fragile"), (1, "right"), (2, "right"), (3, "right")]
    assert "fragile crashed at T=2: KeyError: '[/boom]'" in command(*arguments)[1]


def test_bench_derives_its_figures_from_the_times(as_json, install, fixed_clock):
    install(TorchBackend(), Plugin("mine"))
    code, report = as_json("bench", *SMALL, "--tokens", "1,64")
    assert code == 0 and report["limits"]["gb_per_s"] == pytest.approx(2 * 4096 / 1e-3 / 1e9)
    assert report["limits"]["tflop_per_s"] == pytest.approx(2 * 8**3 / 1e-3 / 1e12)
    order = [(1, "mine", True), (1, "torch", False), (64, "mine", True), (64, "torch", False)]
    assert [(result["tokens"], result["backend"], result["automatic"]) for result in report["results"]] == order
    for result in report["results"]:
        tokens, values = result["tokens"], 3 * 64 * 32
        flops, moved = 2 * tokens * 2 * values, (2 if tokens == 1 else 4) * 2 * values + 4 * tokens * 64
        assert result["us"] == pytest.approx(1000) and not result["graph"]
        assert (result["tflop_per_s"], result["gb_per_s"]) == pytest.approx((flops / 1e9, moved / 1e6))
        assert (result["bound"], result["share_of_limit"]) == ("compute", pytest.approx(flops / (2 * 8**3)))


@pytest.mark.parametrize("name", ["parity", "bench", "demo"])
def test_what_runs_is_quantized_and_prepared(command, install, fixed_clock, monkeypatch, name):
    events, plugin = [], Plugin("mine", lambda call: events.append("run"))
    plugin.build = lambda prepared, problem: events.append("build")
    plugin.prepare = lambda weights: events.append(weights.format) or weights
    install(TorchBackend(), plugin)
    monkeypatch.setitem(PRESETS, "granite-3.1-1b", workload.Shape(4, 2, 64, 32))
    assert command(name, *(*SMALL, "--quant", "fp8") * (name != "demo"), "--tokens", 1)[0] == 0
    assert events.index("build") < events.index("run") and set(events) == {"build", "run", SCHEMES["fp8"].weights}


def test_bench_shows_a_table(command, install, fixed_clock):
    install(TorchBackend(), Plugin("mine"))
    code, out, err = command("bench", *SMALL, "--tokens", 1)
    assert code == 0 and re.search(r"1 +mine\* +1,000 +0.0000246 +0.0248 ", out) and re.search(r"1 +torch  ", out)
    assert "timing T=1" in err and "timing" not in out


def test_bench_fails_when_nothing_was_timed(as_json):
    code, report = as_json("bench", *SMALL, "--backend", "triton")
    assert (code, report["results"]) == (1, []) and "not on cpu" in report["declined"]["triton"]


@pytest.mark.gpu
def test_bench_replays_graphs_on_a_gpu(as_json):
    code, report = as_json("bench", "granite-3.1-1b", "--tokens", 16, "--backend", "triton,torch")
    assert code == 0 and {r["backend"]: r["graph"] for r in report["results"]} == {"triton": True, "torch": False}
    assert all(result["peak_bytes"] >= 16 * 1024 * 2 for result in report["results"])


def test_contenders_take_turns_and_get_their_medians():
    samples = iter([1, 10, 9, 30, 2, 20])
    assert measure.take_turns({"a": lambda: next(samples), "b": lambda: next(samples)}, rounds=3) == {"a": 2, "b": 20}


def test_what_a_plugin_prints_stays_out_of_the_json(install, monkeypatch, capfd):
    install(TorchBackend(), Plugin("chatty", lambda call: (print("from Python"), os.write(1, b"from C"))))
    monkeypatch.setattr(sys, "argv", ["moe-dispatch", "parity", *SMALL, "--tokens", "1", "--json"])
    with pytest.raises(SystemExit):
        cli.main()
    out, err = capfd.readouterr()
    assert json.loads(out)["passed"] and "from Python" in err and "from C" in err


def test_info_and_build_give_json(as_json):
    backends = {backend["name"]: backend for backend in as_json("info")[1]["backends"]}
    assert backends["torch"]["here"] == "yes" and backends["cutlass_w4a8"]["architectures"] == ["sm90"]
    built = as_json("build", "--arch", "H100", "--backend", "triton")
    assert built == (0, {"architecture": "sm90", "backends": ["triton"]})


def test_the_page_has_commands_that_work_and_every_json_field(pytestconfig, as_json, install, fixed_clock):
    page = (pytestconfig.rootpath / "docs" / "reference" / "command.md").read_text("utf-8")
    reports = []
    for name, arguments in re.findall(r"^moe-dispatch (explain|parity|bench) ([^.#\n][^#\n]*)", page, re.MULTILINE):
        elsewhere = ["--tokens", 1, "--device", "H100"] * (name != "explain")  # their layers need a GPU to run
        code, report = as_json("explain", *arguments.split(), *elsewhere)
        assert code == 0, arguments
        reports.append(report)
    assert len(reports) >= 8
    reports += [as_json(name)[1] for name in ("info", "presets")]
    install(TorchBackend(), Plugin("mine"))
    reports += [as_json(name, *SMALL, "--tokens", 1)[1] for name in ("parity", "bench")]

    def keys(value):
        if isinstance(value, list):
            return {key for item in value for key in keys(item)}
        by_name = ("rejected", "declined", "aliases", "versions")
        return {*value, *keys([value[k] for k in value if k not in by_name])} if isinstance(value, dict) else set()

    assert keys(reports) <= set(re.findall(r"`(\w+)`", page))


def test_only_the_command_prints(pytestconfig):
    root = pytestconfig.rootpath
    sources = [path for folder in ("moe_dispatch", "backends") for path in (root / folder).rglob("*.py")]
    printing = {
        path.relative_to(root).parts[:2]
        for path in sources
        if path.name != "__main__.py"
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Name | ast.Attribute)
        and ast.unparse(node) in ("print", "sys.stdout", "sys.stderr", "warnings.warn", "traceback.print_exc")
    }
    assert printing == {("moe_dispatch", "cli")}


class LacksItsExtension(Plugin):
    def is_compiled(self, target):
        raise ImportError("no native code")


def test_a_plugin_that_fails_to_import_later_breaks_no_other(command, install, fixed_clock):
    install(LacksItsExtension("lazy", priority=20), Plugin("sound"), TorchBackend())
    for arguments in (
        ["info"],
        ["explain", *SMALL],
        *([name, *SMALL, "--tokens", "2"] for name in ("parity", "bench")),
    ):
        code, out, _ = command(*arguments)
        assert code == 0 and "failed to load: ImportError: no native code" in " ".join(out.split())


def test_info_gives_the_version_that_is_imported(as_json, tmp_path, monkeypatch):
    (tmp_path / "stray-1.0.dist-info").mkdir()
    (tmp_path / "torch-0.1.dist-info").mkdir()
    (tmp_path / "torch-0.1.dist-info" / "METADATA").write_text("Name: torch\nVersion: 0.1\n")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    assert as_json("info")[1]["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
