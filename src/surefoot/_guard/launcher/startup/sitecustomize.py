"""Python runs this as it starts, because `surefoot run` puts its folder on PYTHONPATH.

The script may start other Pythons, which run it too: old ones, and ones without Surefoot.
"""

# pathlib would slow the start of each of them.
# ruff: noqa: PTH118, PTH120, UP036

import os
import sys


def _start():  # type: () -> None
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    if sys.version_info >= (3, 11):
        _import_surefoot(os.path.normpath(os.path.join(folder, "..", "..", "..")))
        from surefoot._guard.launcher.arming import DROP_IN_VARIABLE, arm

        arm()
        if os.environ.get(DROP_IN_VARIABLE):
            from surefoot.compat import install

            install(os.environ[DROP_IN_VARIABLE].split(",")[1:])
    # Hand over to the sitecustomize that this one hides. If there is none, `site` expects the ImportError.
    del sys.modules["sitecustomize"]  # Python 2 now clears this module's globals, even `__name__`.
    __import__("sitecustomize")


def _import_surefoot(package):  # type: (str) -> None
    """Import the copy that started this run, which need not be on the path."""
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    spec = PathFinder.find_spec("surefoot", [os.path.dirname(package)])
    if spec and spec.loader and "surefoot" not in sys.modules:
        sys.modules["surefoot"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["surefoot"])


_start()
