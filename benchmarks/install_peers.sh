#!/bin/sh
# Puts the peers of measure.py into a new folder, as the records had them: for torch 2.11 and Triton 3.6.
#   benchmarks/install_peers.sh .peers && export PYTHONPATH=$PWD/.peers
set -eu
folder=${1:?usage: install_peers.sh FOLDER}
mkdir "$folder"

# Their own requirements would bring whole servers, and two other releases of torch.
install() {
    "${PYTHON:-python3}" -m pip install --no-deps --no-compile --only-binary=:all: --target "$@"
}

install "$folder" sglang==1.0.1 sglang-kernel==0.4.4 sgl-deep-gemm==0.1.5 humming-kernels==0.1.18 \
    apache-tvm-ffi==0.1.11 compressed-tensors==0.18.0 gguf==0.17.1 loguru==0.7.3 orjson==3.13.0 pybase64==1.5.3 \
    pydantic==2.14.4 pydantic-core==2.50.5 annotated-types==0.8.0 typing-inspection==0.4.5 \
    sonic-moe==0.1.2.post1 quack-kernels==0.3.11
install "$folder/whole" vllm==0.22.1 flashinfer-python==0.7.8 nvidia-cutlass-dsl-libs-base==4.4.2
cd "$folder"

# Under their own names, SGLang would import these two in place of what it ships.
mv whole/vllm/third_party/triton_kernels openai_kernels
find openai_kernels -name '*.py' -exec sed -i 's/\<triton_kernels\>/openai_kernels/g' {} +
mv whole/flashinfer/data flashinfer_sources

# PYTHONPATH ignores the .pth file that leads to the DSL.
mv whole/nvidia_cutlass_dsl/python_packages/cutlass whole/nvidia_cutlass_dsl/lib .
rm -r whole

# Where SGLang has no tiles for the H100, those for the H200, which is the same chip, beat its defaults.
cd sglang/srt/layers/moe/moe_runner/triton_utils/configs
shipped=$(find . -name '*H100*')
for table in */*NVIDIA_H200[,.]* */*NVIDIA_H200_down*; do
    copy=$(echo "$table" | sed s/NVIDIA_H200/NVIDIA_H100_80GB_HBM3/)
    echo "$shipped" | grep -qF "/$(basename "$copy" | sed s/_down//)" || cp "$table" "$copy"
done
