"""The command line. Nothing else prints or exits."""

import gc
import sys

from pointprime.cli.commands import app
from pointprime.cli.options import join_data_values


def main() -> None:
    """Run the command in `sys.argv`."""
    gc.disable()  # until the verb is imported: collections during torch's import only cost time
    app(join_data_values(sys.argv[1:]), prog_name="pointprime")
