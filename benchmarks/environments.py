"""Call a function in a subprocess, optionally in the virtual environment of a peer library.

This module uses only the standard library, so it imports in every environment.
"""

import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def get_peer_python(peer):
    """Return the interpreter of the environment that `scripts/setup PEER` creates."""
    return ROOT / f".venv-{peer}" / "bin" / "python"


def set_up_peer(peer):
    """Create or update the environment of `peer`, and return its interpreter."""
    subprocess.run([ROOT / "scripts" / "setup", peer], check=True)
    return get_peer_python(peer)


def call_in_subprocess(python, function_name, *arguments, thread_count):
    """Return `function(*arguments)`, computed by a new process of the interpreter `python`.

    Args:
        python: Path of the interpreter.
        function_name: `module:function`, for a module in benchmarks/.
        arguments: Picklable values, as the result must also be.
        thread_count: The number of threads that torch uses in the subprocess.
    """
    environment = os.environ | {"OMP_NUM_THREADS": str(thread_count)}
    with tempfile.TemporaryDirectory() as directory:
        exchange_path = Path(directory, "call.pickle")
        exchange_path.write_bytes(pickle.dumps((function_name, arguments)))
        subprocess.run([python, __file__, exchange_path], env=environment, check=True)
        return pickle.loads(exchange_path.read_bytes())


def _serve_call(exchange_path):
    """Replace the pickled call in the file with its pickled result."""
    sys.path.append(str(ROOT / "examples"))
    function_name, arguments = pickle.loads(exchange_path.read_bytes())
    result = pkgutil.resolve_name(function_name)(*arguments)
    exchange_path.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _serve_call(Path(sys.argv[1]))
