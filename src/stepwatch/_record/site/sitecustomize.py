"""On PYTHONPATH below `stepwatch run`, for a Python in which stepwatch is not installed."""

import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if sys.version_info < (3, 10):  # noqa: UP036
        return
    if "stepwatch" not in sys.modules:
        from importlib.util import module_from_spec, spec_from_file_location

        # Loaded by path: its neighbours were installed for another Python, and must stay off sys.path.
        spec = spec_from_file_location("stepwatch", os.path.join(os.path.dirname(os.path.dirname(here)), "__init__.py"))
        assert spec is not None and spec.loader is not None
        sys.modules["stepwatch"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["stepwatch"])
    from stepwatch._record.boot import start_from_environment

    start_from_environment()


def _run_hidden_sitecustomize() -> None:
    this = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
    except ImportError as error:
        sys.modules["sitecustomize"] = this
        if error.name != "sitecustomize":
            raise


_start()
_run_hidden_sitecustomize()
