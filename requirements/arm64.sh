#!/usr/bin/env bash
# Usage: arm64.sh SYSROOT
#
# Unpacks Debian's arm64 libraries into SYSROOT, for cmake/aarch64.cmake. It needs no root, and
# leaves the system's packages alone.
set -euo pipefail

mkdir -p "$1"/apt/{lists,archives}/partial
root=$(realpath "$1")
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
    -o Dir::State::Lists="$root/apt/lists" -o Dir::State::Status=/dev/null -o Dir::Cache="$root/apt")

"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends libcjson-dev libxxhash-dev zlib1g-dev \
    libopenblas-openmp-dev libpcre2-dev libutf8proc-dev libedit-dev libmicrohttpd-dev libcmocka-dev
# The cross-compiler has its own headers of the C library, and the two must not mix.
rm -f "$root"/apt/archives/{libc6,linux-libc}-dev_*.deb
for package in "$root"/apt/archives/*.deb; do
    dpkg-deb --extract "$package" "$root"
done
rm -r "$root/apt"

# An absolute link would lead out of the sysroot.
find "$root" -lname '/*' | while read -r link; do
    ln --symbolic --force --no-dereference --relative "$root$(readlink "$link")" "$link"
done
