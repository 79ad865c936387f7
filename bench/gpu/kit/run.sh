#!/usr/bin/env bash
usage="Usage: run.sh [--small] [--reports DIR] [PART]...

Tests and times requant on this machine's GPU. The parts are, in their default order:
  quick      every check of the kernels, at small sizes
  model      converts, verifies and runs a random model in the shape of SmolLM2-1.7B
  checks     every check of the kernels, at full sizes
  benchmark  decoding and prefill, in each encoding, and calibration's solver
  sanitizer  the small checks under compute-sanitizer, where that is installed
--small makes every part small. Reports go to DIR (default: reports), as they are made."
set -uo pipefail

kit=$(dirname "$(realpath "$0")")
reports=reports
small=()
parts=()
while (($#)); do
    case $1 in
    --small) small=(--quick) ;;
    --reports) reports=${2:?$usage} && shift ;;
    quick | model | checks | benchmark | sanitizer) parts+=("$1") ;;
    *) echo "$usage" >&2 && exit 2 ;;
    esac
    shift
done
((${#parts[@]})) || parts=(quick model checks benchmark sanitizer)

export PATH=$kit/bin:$PATH
export LD_LIBRARY_PATH=$kit/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
if missing=$(ldd "$kit"/bin/* "$kit/lib/librequant-cuda.so" 2>&1 | grep 'not found' | sort -u); then
    printf '%s\n' "$missing" "Add the folder of cuBLAS to LD_LIBRARY_PATH. The machine also needs" \
        "C and C++ runtimes no older than those that the kit was built with." >&2
    exit 3
fi
mkdir -p "$reports" && scratch=$(mktemp -d) || exit 3
trap 'rm -r "$scratch"' EXIT

kernel_checks=(products sampling attention models families features mixtures sequences watching hosting calibration)

# Each step's JSON joins model.jsonl as one line.
step() {
    echo "requant-$*"
    "requant-$1" "${@:2}" --json --quiet >>"$reports/model.jsonl"
}

# Weights must be as near as their bits allow, and the GPU's predictions near the source's.
try_recipe() {
    local min_sqnr=$2 max_kl=$3 recipe=("${@:4}") source=$scratch/source model=$scratch/$1
    step convert "$source" "$model" "${recipe[@]}" &&
        step verify "$model" --source "$source" --text "$kit/demo.txt" --max-tokens "$tokens" \
            --kernels --device cuda --min-sqnr "$min_sqnr" --max-kl "$max_kl" &&
        step run "$model" --device cuda --raw -p 'The river' -n "$tokens"
}

try_model() {
    local tokens=256
    ((${#small[@]})) && tokens=8
    : >"$reports/model.jsonl"
    random-model "$scratch/source" "${small[@]}" &&
        try_recipe int8 40 0.002 --preset int8 &&
        try_recipe int4 20 0.2 --preset int4 &&
        try_recipe blocks 20 0.2 --rule '*embed_tokens.weight=gguf:Q6_K' \
            --rule '*.self_attn.*=gguf:Q4_K' --rule '*.mlp.*=gguf:IQ4_XS'
}

run_part() {
    local check=(gpu-check --report "$reports/$1.json") sanitizer
    case $1 in
    quick) "${check[@]}" --quick "${kernel_checks[@]}" ;;
    model) try_model ;;
    checks) "${check[@]}" "${small[@]}" "${kernel_checks[@]}" ;;
    benchmark) "${check[@]}" "${small[@]}" benchmark calibration-time ;;
    sanitizer)
        sanitizer=$(command -v compute-sanitizer)
        "${check[@]}" ${sanitizer:+--sanitizer "$sanitizer"} sanitizer
        ;;
    esac
}

status=0
for part in "${parts[@]}"; do
    started=$SECONDS
    outcome=passed
    run_part "$part" 2>&1 | tee -a "$reports/log" | sed -u '/^ok /d' || outcome=FAILED status=1
    echo "== $part: $outcome in $((SECONDS - started)) s" | tee -a "$reports/log"
done
exit $status
