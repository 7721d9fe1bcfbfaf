"""The `identity` command."""

import sys


def main(name: str | None = None) -> None:
    match sys.argv[1:]:
        # A build runs the launcher for every file, and importing click would be a fifth of a hit.
        case ["wrap", nvcc, *arguments] if not nvcc.startswith("-"):
            from identity import launcher

            launcher.wrap([nvcc, *arguments])
        case _:
            from identity import cli

            cli.main(prog_name=name)


if __name__ == "__main__":
    main("python -m identity")
