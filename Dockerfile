# The contest image: see docs/contest.md. The slowest and steadiest layers come first.
ARG BASE=docker.io/library/debian:bookworm-slim
FROM ${BASE}

# texlive-fonts-extra takes 1.4 GB, mostly for text faces. Only the families that begin with these names stay.
ARG MATHS_FONTS="bb|boondox|doublestroke|dutchcal|esint|esstix|esvect|fourier|mathabx|mnsymbol|newpx|newtx|stix|yhmath"
# Debian keeps only the newest build of each package, so a pinned version would soon stop building.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates python3 python3-venv tini \
        texlive-latex-base texlive-latex-recommended texlive-latex-extra texlive-fonts-recommended \
        texlive-science texlive-pictures texlive-plain-generic lmodern cm-super \
        texlive-fonts-extra texlive-bibtex-extra texlive-publishers tex-gyre \
    && dpkg -L texlive-fonts-extra > /tmp/fonts \
    && sed -E -i -e '\#/fonts/(afm|ofm|opentype|tfm|truetype|type1|type3|vf)/.*\.#!d' \
        -e "\#/fonts/(tfm|type1|vf)/[^/]+/($MATHS_FONTS)[^/]*/#d" /tmp/fonts \
    && xargs -d '\n' -a /tmp/fonts rm -f && rm /tmp/fonts && mktexlsr \
    && rm -rf /var/lib/apt/lists/*

# The small algebra systems. z3 comes with the Python packages. SAGE=1 adds Sage, a 430 MB download.
ARG SAGE=0
# hadolint ignore=DL3008
RUN apt-get update \
    && if [ "$SAGE" = 1 ]; then set -- sagemath; else set --; fi \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        pari-gp gap-core gap-smallgrp gap-transgrp gap-primgrp \
        singular-ui singular-modules singular-data nauty zstd "$@" \
    && rm -rf /var/lib/apt/lists/*

# LEAN=4.33.0 adds that release of Lean, without Mathlib. LEAN_RELEASES may name a mirror.
ARG LEAN=""
ARG LEAN_RELEASES=https://github.com/leanprover/lean4/releases/download
RUN if [ -n "$LEAN" ]; then \
        if [ "$(uname -m)" = aarch64 ]; then platform=linux_aarch64; else platform=linux; fi \
        && python3 -c 'import sys, urllib.request; urllib.request.urlretrieve(*sys.argv[1:])' \
            "$LEAN_RELEASES/v$LEAN/lean-$LEAN-$platform.tar.zst" /tmp/lean.tar.zst \
        && mkdir /opt/lean && tar --zstd --no-same-owner --strip-components 1 -xf /tmp/lean.tar.zst -C /opt/lean \
        && rm /tmp/lean.tar.zst && /opt/lean/bin/lean --version; \
    fi

ENV PATH=/opt/qedflow/bin:$PATH:/opt/lean/bin
COPY pyproject.toml constraints.txt /usr/src/qedflow/
WORKDIR /usr/src/qedflow
# psycopg is the extra "pool", so that the same image can serve a work pool.
RUN python3 -m venv /opt/qedflow \
    && python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
        > requirements.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt \
        setuptools 'psycopg[binary]'

COPY . .
RUN pip install --no-cache-dir --no-deps --no-build-isolation . \
    && pip check \
    && rm -rf build qedflow.egg-info

ENV DO_NOT_TRACK=1 LANG=C.UTF-8 PYTHONSAFEPATH=1 PYTHONUNBUFFERED=1
WORKDIR /data
# There is no USER: only root can write to an output mount whoever owns it. Models' code drops every capability.
# The organisers pass no --init, so tini is PID 1. It reaps orphans and forwards signals.
ENTRYPOINT ["tini", "--", "python", "-m", "qedflow.cli.container"]
