"""Find the user's Fleet."""

import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType

from enrich_fleet.errors import EnrichError
from enrich_fleet.fleet import Fleet


def load_app(app: str | None) -> Fleet:
    """Import `tasks.py` or `package.module`, optionally followed by `:variable`."""
    if not app:
        raise EnrichError("No tasks file is named. Pass --app tasks.py, or set ENRICH_APP.")
    target, _, variable = app.partition(":")
    is_file = target.endswith(".py") or "/" in target
    if is_file and not Path(target).is_file():
        raise EnrichError(f"The tasks file {target} does not exist.")
    try:
        module = _import_file(Path(target).resolve()) if is_file else _import_module(target)
    except (Exception, SystemExit) as error:
        raise EnrichError(f"Cannot load {target}{_line_of(error, target)}: {_describe(error)}") from error

    fleets = {id(v): v for k, v in vars(module).items() if isinstance(v, Fleet) and variable in ("", k)}
    if not fleets:
        raise EnrichError(f"{target} has no Fleet{variable and ' named ' + variable}. Add `fleet = Fleet()`.")
    if len(fleets) > 1:
        raise EnrichError(f"{target} has several Fleets. Name one, as in {target}:fleet.")
    (fleet,) = fleets.values()
    if not fleet.tasks:
        raise EnrichError(f"The Fleet in {target} has no tasks.")
    return fleet


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    # Its neighbours can import it by name, unless that would replace a module that is already in use.
    name = path.stem if path.stem not in sys.modules else f"enrich_app_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise EnrichError("it is not a .py file")
    sys.path.insert(0, str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _line_of(error: BaseException, target: str) -> str:
    stem = target.removesuffix(".py").replace("/", ".").rsplit(".", 1)[-1]
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).stem == stem]
    return f", line {lines[-1]}" if lines else ""


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, EnrichError) else f"{type(error).__name__}: {error}"
