"""Looks for cliffs: every format on layers and batch sizes that measure.py lacks. It takes the same options.

python sweep.py --peers --backends triton > sweep.csv; python score.py sweep.csv --cliffs
"""

import measure
from workloads import WEIGHT_BYTES, WORKLOADS, Workload

SHAPES = {"olmoe": (64, 8, 2048, 1024), "qwen3-next": (512, 10, 2048, 512), "glm-air-tp2": (128, 8, 4096, 704)}
LAYERS = {
    f"{name}-{quant}": Workload(experts, top_k, hidden, intermediate, quant)
    for name, (experts, top_k, hidden, intermediate) in SHAPES.items()
    for quant in WEIGHT_BYTES
    if intermediate % 128 == 0 or quant not in ("fp8", "w4a8", "gptq", "awq")  # no checkpoint cuts a group
}


def main(workloads, script):
    WORKLOADS.clear()
    WORKLOADS.update(workloads)
    measure.TOKENS, measure.__file__ = (2, 40, 400, 6000), script  # its compiling processes start from this script too
    measure.main()


if __name__ == "__main__":
    main(LAYERS, __file__)
