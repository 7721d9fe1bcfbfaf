"""The `identity` command."""

import sys

from identity import search_path


def main(name: str | None = None) -> None:
    # `python -m` and PYTHONPATH=. put the working directory before our dependencies.
    sys.path[:] = search_path.without_project(sys.path)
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
    main("python -m identity")
