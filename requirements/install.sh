#!/usr/bin/env bash
# Usage: install.sh VENV GROUP [COMMAND...]
#
# Installs a group's Debian packages, and then its Python packages into VENV, at the versions in
# lock.txt. COMMAND needs only the former, so it runs while the latter arrive.
set -euo pipefail

venv=$1
group=$2
shift 2
requirements=$(dirname "$0")/$group.txt
lock=$(dirname "$0")/lock.txt

packages=(build-essential cmake pkg-config python3-venv ca-certificates libcjson-dev libxxhash-dev
    zlib1g-dev libopenblas-openmp-dev libpcre2-dev libutf8proc-dev libedit-dev libmicrohttpd-dev)
case $group in
demo) lock=/dev/null ;; # it must also work on a Python that is too old for the lock
bench) packages+=(libcmocka-dev) ;;
test | stress)
    packages+=(libcmocka-dev strace chromium libopenmpi-dev openmpi-bin mandoc zsh fish
        libopenblas0-pthread valgrind)
    ;;
fuzz) packages+=(libcmocka-dev clang libclang-rt-dev libomp-dev) ;;
release) packages+=(git dpkg-dev file debootstrap qemu-user {gcc,g++}-aarch64-linux-gnu) ;;
lint) packages+=(libcmocka-dev clang-format clang-tidy libomp-dev libopenmpi-dev) ;;
esac

missing=()
if command -v dpkg-query >/dev/null; then
    for package in "${packages[@]}"; do
        status=$(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>&1) || true
        [[ $status == installed* ]] || missing+=("$package")
    done
    echo "Debian packages to install with apt-get: ${missing[*]:-none}"
else
    echo "This is not Debian or Ubuntu, so install your system's equivalents of: ${packages[*]}"
fi
echo "Python packages to install into $venv: $(grep -o '^[a-z][a-z0-9_-]*' "$requirements" | xargs)"

if ((${#missing[@]})); then
    apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
    ((EUID == 0)) || apt=(sudo "${apt[@]}")
    "${apt[@]}" update
    "${apt[@]}" install --no-install-recommends "${missing[@]}"
fi

[[ -x $venv/bin/pip ]] || "${PYTHON:-python3}" -m venv "$venv"

install_from_conda_forge() {
    for package; do
        prefix=$(realpath "$venv")/${package%%=*}
        [[ -d $prefix ]] && continue
        echo "conda-forge packages to install into $venv/${package%%=*}: ${package%%=*}"
        micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "$package"
    done
}

# The GGUF tests check against llama.cpp's programs and Ollama, and skip without them.
if [[ $group == test || $group == stress ]] && command -v micromamba >/dev/null; then
    install_from_conda_forge 'llama.cpp=9222=cpu*' 'ollama=0.24.0=cpu*' &
fi

# uv unpacks torch in a quarter of pip's time. It reads none of pip's settings, so it is given the
# index, and the patience, that a mirror needs.
[[ -x $venv/bin/uv ]] || "$venv/bin/pip" install --quiet --constraint "$lock" uv
index=${PIP_INDEX_URL:-$("$venv/bin/pip" config get global.index-url 2>/dev/null || true)}
UV_HTTP_TIMEOUT=${UV_HTTP_TIMEOUT:-300} "$venv/bin/uv" pip install --quiet --python "$venv" \
    ${index:+--default-index "$index"} --requirement "$requirements" --constraint "$lock" &
uv=$!
trap 'kill $uv 2>/dev/null' EXIT
"$@"
trap - EXIT
wait $uv
wait
