"""Looks for cliffs: every format on layers and batch sizes that measure.py lacks. It takes the same options.

python sweep.py --peers --backends triton > sweep.csv; python score.py sweep.csv --cliffs
"""

import measure
from workloads import WORKLOADS, Workload

SHAPES = {"olmoe": (64, 8, 2048, 1024), "qwen3-next": (512, 10, 2048, 512), "glm-air-tp2": (128, 8, 4096, 704)}
IN_WHOLE_GROUPS = ("fp8", "w4a8", "gptq", "awq")  # no checkpoint cuts one of their 128 columns
QUANTS = ("bf16", "fp8_channel", "fp8_tensor", "int8", "w8a16", "w4a16", "nvfp4", "mxfp4", *IN_WHOLE_GROUPS)


def main(workloads, script):
    WORKLOADS.clear()
    WORKLOADS.update(workloads)
    measure.TOKENS, measure.__file__ = (2, 40, 400, 6000), script  # its compiling processes start from this script too
    measure.main()


if __name__ == "__main__":
    layers = {f"{name}-{quant}": Workload(*sizes, quant) for name, sizes in SHAPES.items() for quant in QUANTS}
    main(
        {name: w for name, w in layers.items() if w.intermediate % 128 == 0 or w.quant not in IN_WHOLE_GROUPS}, __file__
    )
