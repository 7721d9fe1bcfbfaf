"""The `identity` command."""

import os
import sys


def main(name: str | None = None) -> None:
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


if __name__ == "__main__":
    # `python -m` searches the working directory first, where a project may have its own click.py.
    # The folder stays only if we were found in it.
    if not sys.flags.safe_path and sys.path[0] != os.path.dirname(os.path.dirname(__file__)):
        del sys.path[0]
    main("python -m identity")
