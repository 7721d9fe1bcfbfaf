"""`identity run` puts this folder on PYTHONPATH, so Python imports this before the script.

Every Python that the script starts gets here too, even one of another version or environment.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder

_HERE = os.path.dirname(__file__)
_HOME = os.path.realpath(os.path.normpath(os.path.join(_HERE, "../../..")))


def _install_apart() -> None:
    """With PYTHONPATH=. the project's own json.py or attrs.py would be taken for ours."""
    path = sys.path.copy()
    try:
        project = {os.getcwd(), os.path.dirname(os.path.realpath(sys.argv[0] or "-"))}
    except OSError:  # The working directory has been removed.
        project = set()
    on_path = [folder for folder in path if os.path.realpath(folder) in project - {_HOME}]
    sys.path[:] = [folder for folder in path if folder not in on_path]
    try:
        _install(on_path)
    finally:
        sys.path[:] = path


def _install(on_path: list[str]) -> None:
    loaded_by_python = set(sys.modules)
    # The package may have been found through the working directory, which is no longer searched.
    sys.path.insert(0, _HOME)
    try:
        import identity  # noqa: F401
    finally:
        del sys.path[0]
    from identity.audit.running import namesakes
    from identity.audit.running.orders import HELPER, Orders
    from identity.installing import install

    orders = Orders.given()
    watch = None
    if orders.watch:  # These imports would slow the start of every other job.
        from identity.audit.running.watched import Names
        from identity.graph.guard.watching import Deferred

        watch = Deferred(Names(orders.watch).resolve)
    install(watch=watch, on_stale=orders.on_stale, policies=orders.policies, strict=orders.strict)
    if HELPER not in os.environ:
        from identity.audit.running import recorder

        recorder.start(orders)
    namesakes.keep_apart(loaded_by_python, on_path)


sys.path[:] = [folder for folder in sys.path if folder != _HERE]
try:
    # This file hides any other sitecustomize, such as Debian's, so we run that too.
    if PathFinder.find_spec(__name__):
        del sys.modules[__name__]
        import_module(__name__)
finally:
    if os.environ.get("_IDENTITY_RUN_PREFIX") == sys.prefix:
        _install_apart()
