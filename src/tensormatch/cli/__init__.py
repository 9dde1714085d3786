"""The ``tensormatch`` command."""

import gc
import os
import sys
from collections.abc import Sequence

MATCH, DIFFER, TROUBLE = 0, 1, 2
INTERRUPTED, PIPE_CLOSED = 130, 141
"""What a shell reports for a process that SIGINT or SIGPIPE has ended."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit code, which is 1 only if the tensors differ."""
    if arguments is None:
        _tune_process()
    try:
        # Imported here, so that Ctrl-C is quiet from the start and a broken install exits 2.
        from tensormatch.cli.commands import run

        return run(sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:
        return INTERRUPTED
    except (BrokenPipeError, SystemExit):  # Typer and Rich exit 1 if the help meets a closed pipe.
        from tensormatch.cli.terminal import drop_output

        drop_output(sys.stdout)
        return PIPE_CLOSED
    except Exception as error:
        from tensormatch.cli.terminal import complain

        complain(error)
        return TROUBLE
    finally:
        if arguments is None:
            gc.freeze()  # Otherwise the exit waits for a search through every imported object.


def _tune_process() -> None:
    # Imports and reports make many objects and little garbage, so frequent collections find none.
    gc.set_threshold(200_000, 20, 100)
    # Nothing here multiplies large matrices, and the idle threads of BLAS spin on our cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
