"""The `identity` command."""

import os
import sys


def main(name: str | None = None) -> None:
    _leave_out_the_working_directory()
    match sys.argv[1:]:
        # A build runs the launcher for every file, and importing click would be a fifth of a hit.
        case ["wrap", nvcc, *arguments] if not nvcc.startswith("-"):
            from identity import launcher

            launcher.wrap([nvcc, *arguments])
        case _:
            try:
                from identity import cli

                cli.start(name)
            except KeyboardInterrupt:  # It came before the command could take it.
                sys.exit(130)


def _leave_out_the_working_directory() -> None:
    """`python -m` and PYTHONPATH=. search it first, and a project may have its own click.py."""
    home = os.path.dirname(os.path.dirname(__file__))
    try:
        if not os.path.samefile(".", home):
            here = os.getcwd()
            sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    except OSError:  # It has been removed, so nothing is found in it.
        pass


if __name__ == "__main__":
    main("python -m identity")
