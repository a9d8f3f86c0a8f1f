import subprocess
import sys

PROGRAM = """
import sys, torch

def refuse(*arguments):
    raise SystemExit("CUDA was asked")

for name in ("_lazy_init", "init", "is_available", "device_count"):  # so that it shows without a GPU too
    setattr(torch.cuda, name, refuse)
before = set(sys.modules)
import moe_dispatch
added = {name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names
print(sorted(added), [name for name in ("cli", "testing", "transformers") if f"moe_dispatch.{name}" in sys.modules])
"""


def test_importing_loads_three_small_packages_and_no_more_of_torch_and_leaves_cuda_alone():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert result.stdout == "['moe_dispatch', 'msgspec', 'pluggy', 'safetensors'] []\n", result.stderr


def test_without_transformers_its_module_says_what_to_install():
    program = "import sys; sys.modules['transformers'] = None; import moe_dispatch.transformers"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    *_, error, note = result.stderr.splitlines()
    assert error.startswith("ModuleNotFoundError") and note.endswith("pip install 'transformers>=5.17'")
