#!/bin/sh
# Compiles watch.o. On Debian it needs the packages clang, llvm and libbpf-dev.
set -eu
cd "$(dirname "$0")"

# A test compares this sum with the sources, so a stale object cannot pass.
sum=$(cat kernel.h watch.c | sha256sum | cut -c1-16)

clang -target bpfel -mcpu=v3 -O2 -g -Wall -Werror -fdebug-prefix-map="$PWD"=. \
	-idirafter "/usr/include/$(uname -m)-linux-gnu" -DSOURCE_SUM="0x$sum" -c watch.c -o watch.o
llvm-strip -g watch.o
