# Functions that find Python and uv, and create virtual environments. Set $root, then source this.

export UV_HTTP_TIMEOUT="${UV_HTTP_TIMEOUT:-180}"  # seconds; a mirror may be slow to serve torch

# list_executables NAME: print every executable of that name on PATH and in pyenv's versions.
list_executables() (
    IFS=:
    for directory in $PATH "${PYENV_ROOT:-$HOME/.pyenv}"/versions/*/bin; do
        if [ -x "$directory/$1" ]; then echo "$directory/$1"; fi
    done
)

# is_python EXECUTABLE VERSION...: succeed if it runs, and is CPython at one of those versions.
# It is run, as a pyenv shim exists even for a version that pyenv will not start.
# Free-threaded builds are rejected, because several dependencies have no wheels for them.
is_python() (
    executable=$1
    shift
    "$executable" -c 'import sys, sysconfig
is_standard = sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED")
sys.exit(not (is_standard and "%d.%d" % sys.version_info[:2] in sys.argv[1:]))' "$@" \
        </dev/null >/dev/null 2>&1
)

# find_python VERSION...: print the first of those versions that is installed, or nothing.
# $PYTHON is preferred if it is one of them.
find_python() {
    if [ -n "${PYTHON:-}" ] && is_python "$PYTHON" "$@"; then
        command -v "$PYTHON"
        return
    fi
    for version in "$@"; do
        { list_executables "python$version"; list_executables python3; } |
            while read -r candidate; do
                if is_python "$candidate" "$version"; then echo "$candidate" && break; fi
            done | grep . && return
    done
    return 0
}

# find_uv: print the path of uv. If it is not on PATH, any working pip installs it into .venv-uv.
find_uv() {
    if uv --version >/dev/null 2>&1; then
        command -v uv
        return
    fi
    private_uv="$root/.venv-uv/bin/uv"
    if [ ! -x "$private_uv" ]; then
        list_executables python3 | while read -r candidate; do
            "$candidate" -m pip --version </dev/null >/dev/null 2>&1 || continue
            PIP_ROOT_USER_ACTION=ignore "$candidate" -m pip install --quiet --upgrade \
                --disable-pip-version-check --only-binary :all: --target "$root/.venv-uv" uv \
                </dev/null >&2 && break
        done
    fi
    if [ ! -x "$private_uv" ]; then
        echo "Cannot install uv: no python3 with a working pip. Install uv or pip, and retry." >&2
        return 1
    fi
    echo "$private_uv"
}

# create_environment DIRECTORY VERSION...: replace DIRECTORY with an empty virtual environment.
# uv downloads the first version only if none of them is installed. Needs $uv.
create_environment() (
    directory=$1
    shift
    interpreter=$(find_python "$@")
    rm -rf "$directory"
    if [ -n "$interpreter" ]; then
        "$uv" venv --quiet --no-project --seed --python "$interpreter" "$directory"
    elif ! "$uv" venv --quiet --no-project --seed --managed-python --python "$1" "$directory"; then
        echo "Python $1 is not installed, and uv cannot download it. Install it, and retry." >&2
        return 1
    fi
)
