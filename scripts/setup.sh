# Sourced by scripts/demo, scripts/test and .ci/run. Each need_* function returns at once if its work is done.
# Written for bash 3.2, which macOS ships.
# shellcheck shell=bash

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
VENV=$ROOT/.venv

export DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1 PREFECT_SERVER_ANALYTICS_ENABLED=false
export PIP_DISABLE_PIP_VERSION_CHECK=1
# The last folder is MacTeX's, which a shell opened before its install does not have.
export PATH=$VENV/bin:$PATH:/Library/TeX/texbin

TEX_PACKAGES="texlive-latex-base texlive-latex-recommended texlive-latex-extra texlive-fonts-recommended
    texlive-science texlive-pictures texlive-plain-generic lmodern cm-super
    texlive-fonts-extra texlive-bibtex-extra texlive-publishers tex-gyre"
# One file from each of those packages: pdflatex can be there without them.
TEX_FILES="amsmath.sty mathtools.sty cleveref.sty rsfs10.tfm stmaryrd.sty tikz-cd.sty ulem.sty
    lmodern.sty sfrm1000.pfb bbm.sty mathscinet.sty elsarticle.cls qtmr.pfb"

say() { printf 'set-up: %s\n' "$*" >&2; }
fail() { say "$@"; exit 2; }
have() { command -v "$1" >/dev/null 2>&1; }

# install_system WHAT APT_PACKAGES BREW_ARGUMENTS
# shellcheck disable=SC2086  # The lists are split on purpose.
install_system() {
    local as_root="" packages
    packages=$(printf '%s ' $2)
    if have apt-get; then
        if [ "$(id -u)" != 0 ]; then
            have sudo || fail "$1 is missing, and there is no sudo. As root, run: apt-get install $packages"
            as_root=sudo
        fi
        say "installing $1 with apt"
        # One dead source fails the update, though the lists that we need may have arrived.
        $as_root apt-get update -qq >&2 || say "apt-get update failed; trying the lists already here"
        $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
            -o DPkg::Lock::Timeout=300 $packages >/dev/null ||
            fail "apt could not install $1. Mend the error above, or install these yourself: $packages"
    elif have brew; then
        say "installing $1 with Homebrew"
        brew install $3 >&2 || fail "Homebrew could not install $1. Mend the error above and run this again."
    else
        fail "$1 is missing, and neither apt nor Homebrew is here. Install your system's equivalent" \
            "of these Debian packages and run this again: $packages"
    fi
    hash -r
}

missing_tex() {
    local file
    if ! have pdflatex || ! have kpsewhich; then
        echo pdflatex
        return
    fi
    for file in $TEX_FILES; do
        kpsewhich "$file" >/dev/null || printf '%s ' "$file"
    done
}

need_tex() {
    [ -n "$(missing_tex)" ] || return 0
    install_system "TeX Live" "$TEX_PACKAGES" texlive
    [ -z "$(missing_tex)" ] || fail "TeX still lacks: $(missing_tex). If another TeX comes first on PATH" \
        "($(command -v pdflatex)), add the files to it with tlmgr, or take it off PATH."
}

ALGEBRA_PACKAGES="pari-gp gap-core gap-smallgrp gap-transgrp gap-primgrp singular-ui singular-modules
    singular-data nauty"

# They run only in the sandbox, which needs Linux. Without them, models are offered fewer tools.
need_algebra() {
    [ "$(uname -s)" = Linux ] || return 0
    if have gp && have gap && have Singular && { have nauty-geng || have geng; }; then
        if [ "$(command -v gap)" != /usr/bin/gap ] || ! have dpkg || [ -d /usr/share/gap/pkg/SmallGrp ]; then return 0; fi
    fi
    (install_system "PARI/GP, GAP, Singular and nauty" "$ALGEBRA_PACKAGES" "pari singular nauty") ||
        say "going on without the algebra systems"
}

need_test_programs() {
    have pdftotext || install_system Poppler poppler-utils poppler
    if have chromium || have chromium-browser || have google-chrome || [ -d /Applications/Chromium.app ]; then
        return 0
    fi
    # Ubuntu has Chromium only as a snap, which fails in a container. The other tests can still run.
    (install_system Chromium chromium "--cask chromium") || say "going on without a browser for the tests"
}

# Debian and Homebrew keep the server's programs off PATH. The tests start a server of their own.
need_postgres() {
    local program
    for program in /usr/lib/postgresql/*/bin/initdb {/opt/homebrew,/usr/local}/opt/postgresql*/bin/initdb; do
        if [ -x "$program" ]; then return 0; fi
    done
    have initdb || install_system PostgreSQL postgresql postgresql@17
}

# Only lean and lake go on PATH, since conda's folder also has compilers that would hide the system's.
need_lean() {
    local home=$ROOT/.tools/lean links=$ROOT/.tools/lean-bin
    if have lean; then return 0; fi
    if [ ! -x "$links/lean" ]; then
        if ! have micromamba; then
            say "going on without Lean. For its tests, install elan (https://lean-lang.org/install) or micromamba"
            return 0
        fi
        say "installing Lean into .tools with micromamba (600 MB, and 3.7 GB on disk)"
        rm -rf "$home" "$links"
        if ! micromamba create -q -y -p "$home" --override-channels -c conda-forge lean4=4.33 >&2; then
            say "micromamba could not install Lean; going on without it"
            return 0
        fi
        mkdir -p "$links" && ln -s ../lean/bin/lake ../lean/bin/lean "$links"
    fi
    export PATH=$PATH:$links
}

# An older uv would ignore the setting in pyproject.toml that makes the editable install strict.
usable_uv() { [[ $("$1" pip install --help 2>/dev/null) == *--config-settings-package* ]]; }

need_uv() {
    for UV in "$ROOT/.tools/bin/uv" uv; do
        if usable_uv "$UV"; then return 0; fi
    done
    UV=$ROOT/.tools/bin/uv
    # A bare PATH entry for .venv would hide the system's pip.
    local PATH=${PATH#"$VENV/bin:"}
    python3 -m pip --version >/dev/null 2>&1 ||
        install_system "Python with pip" "python3 python3-pip ca-certificates" python
    say "installing uv into .tools"
    PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --upgrade --target "$ROOT/.tools" "$(pinned uv)" >&2 ||
        fail "pip could not install uv. Mend the error above, or install uv yourself, and run this again."
}

pinned() { sed -n "s/^\($1==[^ ;]*\).*/\1/p" "$ROOT/constraints.txt" | tail -n 1; }

# The strict editable install links each source file, so a new file, or a moved checkout, needs a new install.
fingerprint() (
    cd "$ROOT" || exit
    {
        pwd -P
        cat pyproject.toml constraints.txt
        ls -d ./*.py build/__editable__.* 2>/dev/null || true
        for marker in */__init__.py; do
            find "${marker%/*}" -type f ! -path '*/__pycache__/*' ! -name '.*'
        done | LC_ALL=C sort
    } | cksum
)

venv_works() {
    # A moved environment still has a working python, but its programs point at the old place.
    [ "$(cat "$VENV/.root" 2>/dev/null || echo "$ROOT")" = "$ROOT" ] &&
        "$VENV/bin/python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

uv_install() {
    (cd "$ROOT" && "$UV" pip install --quiet --python "$VENV/bin/python" --constraint constraints.txt "$@")
}

# On Linux the default torch brings several gigabytes of CUDA libraries, of no use without an NVIDIA GPU.
prefer_cpu_torch() {
    [ "$(uname -s)" = Linux ] && ! have nvidia-smi || return 0
    local torch
    torch=$(pinned torch)
    # pip goes first because it honours the user's own wheel folders and mirrors, which uv does not read.
    uv_install pip
    "$VENV/bin/python" -m pip install --quiet --no-deps --no-compile --only-binary :all: "$torch+cpu" >/dev/null 2>&1 ||
        uv_install --no-deps --torch-backend cpu "$torch" 2>/dev/null ||
        say "found no CPU build of torch; taking the default one, about 3 GB"
}

# need_python [EXTRA]
need_python() {
    local extra=${1:-} stamp=$VENV/.installed-${1:-base}
    if venv_works && [ "$(cat "$stamp" 2>/dev/null)" = "$(fingerprint)" ]; then return 0; fi
    need_uv
    if ! venv_works; then
        say "creating .venv"
        "$UV" venv --quiet --clear --no-project --python '>=3.11' "$VENV" ||
            fail "uv could not find or fetch Python 3.11 or newer. Install one and run this again."
        echo "$ROOT" >"$VENV/.root"
    fi
    say "installing qedflow${extra:+[$extra]} into .venv"
    if [ "$extra" = local ]; then prefer_cpu_torch; fi
    # Byte-compiled now, since Prefect starts in many processes at once and each would do it again.
    uv_install --compile-bytecode --reinstall-package qedflow --editable ".${extra:+[$extra]}" ||
        fail "uv could not install the Python packages. Mend the error above and run this again."
    # uv leaves out the editable source. A syntax error there is better reported by what imports it.
    "$VENV/bin/python" -m compileall -qq "$ROOT"/build/__editable__.* || true
    fingerprint >"$stamp"
}
