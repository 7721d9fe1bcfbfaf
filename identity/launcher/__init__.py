"""`identity wrap` and `identity-nvcc`: nvcc's own command line, through the cache.

Whatever goes wrong on our side, nvcc then gets the command as it was given. So this module imports
the rest only where a failure can be caught.
"""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from identity.errors import CacheMissError, IdentityError, UncacheableError
from identity.launcher import process


def wrap(words: Sequence[str]) -> NoReturn:
    """Do what this command would do, and exit as it would. Its first word is nvcc."""
    try:
        process.prepare()
        from identity.launcher import serving

        status = serving.serve(words)
    except process.Interrupted as interruption:
        process.die(interruption.number)
    except (CacheMissError, UncacheableError) as error:  # The user has asked for these errors.
        process.say(str(error))
        status = 1
    except Exception as error:
        cause = str(error) if isinstance(error, IdentityError) else repr(error)
        process.say(f"nvcc runs without the cache: {cause}")
        status = None
    if status is None:
        process.become(words)
    process.end(status)


def as_nvcc() -> NoReturn:
    """The nvcc is the one that `identity.compile` would use."""
    from identity.toolchain import nvcc

    try:
        path = nvcc.find().path
    except IdentityError as error:
        path = "nvcc"
        # With this setting, what was imported from a bundle needs no nvcc.
        if not os.environ.get("IDENTITY_NO_COMPILER"):
            process.say(str(error))
            process.end(process.NOT_FOUND)
    if os.path.realpath(path) == os.path.realpath(sys.argv[0]):
        process.say(f"{path} is this launcher; set IDENTITY_NVCC to the real nvcc")
        process.end(process.NOT_FOUND)
    wrap([path, *sys.argv[1:]])
