#!/usr/bin/env bash
# Usage: pack.sh BUILD KIT.tar.gz [emulated]
#
# Packs gpu-check, the tools, the plug-in and their libraries for another machine.
set -euo pipefail

build=$1
archive=$2
here=$(dirname "$0")
gpu_check=$build/bench/gpu-check
plugin=$build/lib/librequant-cuda.so
if [[ ${3:-} == emulated ]]; then
    gpu_check=$build/tests/gpu-check-emulated
    plugin=$build/tests/librequant-cuda-emulated.so
fi
# The C and C++ runtimes go with a system, and cuBLAS is ten times the size of the kit.
left_out='/lib(c|m|dl|rt|pthread|stdc\+\+|gcc_s|cublas|cublasLt)\.so'

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
kit=$scratch/gpu-kit
mkdir -p "$kit/bin" "$kit/lib"
cp "$here/run.sh" "$here/../../../fixtures/demo.txt" "$kit"
cp "$build"/bin/requant-* "$build/bench/random-model" "$kit/bin"
cp "$gpu_check" "$kit/bin/gpu-check"
cp "$plugin" "$kit/lib/librequant-cuda.so"
ldd "$kit"/bin/* "$kit"/lib/* | awk '$2 == "=>" {print $3}' | sort -u | grep -vE "$left_out" |
    xargs -d '\n' cp --dereference --target-directory "$kit/lib"

tar -C "$scratch" -czf "$scratch/archive" gpu-kit
mv "$scratch/archive" "$archive"
echo "$archive: $(du --apparent-size -h "$archive" | cut -f1). Unpack it there, and run gpu-kit/run.sh."
