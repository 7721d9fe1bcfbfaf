"""`identity run` puts this folder on PYTHONPATH, so Python imports this before the script.

Every Python that the script starts gets here too, even one of another version or environment.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder

_HERE = os.path.dirname(__file__)


def _start() -> None:
    loaded_by_python, path = set(sys.modules), sys.path.copy()
    try:
        # We may have been found through the working directory, which is no longer searched.
        sys.path.insert(0, os.path.normpath(os.path.join(_HERE, "../../..")))
        from identity import search_path

        sys.path[:] = search_path.without_project(path, sys.argv[0])
        from identity.audit.running import namesakes

        _install()
        namesakes.keep_apart(loaded_by_python, [each for each in path if each not in sys.path])
    finally:
        sys.path[:] = path


def _install() -> None:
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


sys.path[:] = [folder for folder in sys.path if folder != _HERE]
try:
    # This file hides any other sitecustomize, such as Debian's, so we run that too.
    if PathFinder.find_spec(__name__):
        del sys.modules[__name__]
        import_module(__name__)
finally:
    if os.environ.get("_IDENTITY_RUN_PREFIX") == sys.prefix:
        _start()
