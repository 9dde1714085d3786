"""The ``tensormatch`` command."""

import gc
import os
import sys
from collections.abc import Sequence

from tensormatch.cli import terminal
from tensormatch.cli.bus_errors import exiting_on_bus_error


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit code, which is 1 only if the tensors differ."""
    if arguments is None:
        _tune_process()
    try:
        # Imported here, so that Ctrl-C is quiet from the start and a broken install exits 2.
        from tensormatch.cli.commands import run

        with exiting_on_bus_error():
            return run(sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:
        return terminal.INTERRUPTED
    except (BrokenPipeError, SystemExit):  # Typer and Rich exit 1 if the help meets a closed pipe.
        terminal.drop_output(sys.stdout)
        return terminal.PIPE_CLOSED
    except Exception as error:
        terminal.complain(error)
        return terminal.TROUBLE
    finally:
        if arguments is None:
            gc.freeze()  # Otherwise the garbage collector visits every object on exit.


def _tune_process() -> None:
    # Imports and reports make many objects and little garbage, so frequent collections find none.
    gc.set_threshold(200_000, 20, 100)
    # Nothing here multiplies large matrices, and the idle threads of BLAS spin on our cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
