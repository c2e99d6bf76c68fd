#!/bin/sh
# Usage: create_venv.sh PYTHON VERSION
# Creates .venv with the interpreter PYTHON. If pythonVERSION is missing, uv finds one, or downloads
# it into uv's directory for the user.
set -eu
python=$1 version=$2 log=.uv/log

# A version manager's shim can be on PATH without its interpreter, so the test is to run it.
if "$python" -c '' 2>/dev/null; then
    exec "$python" -m venv .venv
fi
if [ "$python" != "python$version" ]; then
    echo "PYTHON=$python does not run. Give the path of Python $version, or omit PYTHON." >&2
    exit 1
fi

install_uv() {
    python3 -m venv .uv && .uv/bin/pip install uv && uv=.uv/bin/uv
}

echo "$python is not on PATH, so uv gets it."
mkdir -p .uv
{
    { uv=$(command -v uv) || install_uv; } &&
        "$uv" run --no-project --python "$version" python -m venv .venv
} >"$log" 2>&1 || {
    echo "uv could not get Python $version (see $log). Install it, and run make PYTHON=/path/to/it." >&2
    exit 1
}
