"""Loads and runs the user's Python functions: hooks, custom checks and stubs."""

import asyncio
import inspect
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from rig.errors import BadInput, RigError

TIMEOUT_S = 120

Hook = Callable[[Any], Any]


class HookError(RigError):
    """The user's function raised an exception or timed out."""


@dataclass(slots=True)
class CallSetup:
    """The argument of `before_call`, which may change the URL, headers, parameters and phone numbers."""

    id: str
    scenario: str
    repeat: int
    carrier_call_id: str
    url: str
    headers: dict[str, str]
    parameters: dict[str, str]
    from_number: str
    to_number: str


class Hooks:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._modules: dict[Path, ModuleType] = {}

    def find_function(self, name: str) -> Hook:
        """`name` is `file.py:function` or `module:function`. Raises BadInput."""
        source, _, function = name.rpartition(":")
        if not source:
            raise BadInput(f"{name!r} does not name a function. Write it as hooks.py:function.")
        if str(self._directory) not in sys.path:
            sys.path.append(str(self._directory))
        try:
            module = (
                self._load_module(self._directory / source)
                if source.endswith(".py")
                else import_module(source)
            )
        except (Exception, SystemExit) as error:
            raise BadInput(
                f"could not load {source}: {_describe_error(error)}. Paths are relative to the suite."
            ) from error
        hook: Hook | None = getattr(module, function, None)
        if not callable(hook):
            raise BadInput(f"{source} has no function named {function!r}. Check the spelling.")
        return hook

    async def run_function(self, name: str, argument: object, role: str = "hook") -> Any:
        """Raises HookError."""
        hook = self.find_function(name)
        timeout = asyncio.timeout(TIMEOUT_S)
        try:
            async with timeout:
                result = await _run_in_daemon_thread(hook, argument)
                return await result if inspect.isawaitable(result) else result
        except (Exception, SystemExit) as error:
            cause = f"it took over {TIMEOUT_S} s" if timeout.expired() else _describe_error(error)
            raise HookError(f"the {role} {name} failed: {cause}") from error

    def _load_module(self, path: Path) -> ModuleType:
        if path not in self._modules:
            spec = spec_from_file_location(f"rig_hooks_{path.stem}", path)
            assert spec and spec.loader
            module = sys.modules[spec.name] = module_from_spec(spec)
            spec.loader.exec_module(module)
            self._modules[path] = module
        return self._modules[path]


def _run_in_daemon_thread(hook: Hook, argument: object) -> asyncio.Future[Any]:
    """Use a daemon thread, because a pool's thread would make Ctrl-C wait for a hook that hangs."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run_hook() -> None:
        try:
            future.set_result(hook(argument))
        except BaseException as error:
            future.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

    threading.Thread(target=run_hook, daemon=True).start()
    return asyncio.wrap_future(future)


def _describe_error(error: BaseException) -> str:
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if "importlib" not in frame.filename
    ]
    user_frames = [frame for frame in frames if frame.filename != __file__]
    location = f" ({Path(user_frames[0].filename).name}:{user_frames[0].lineno})" if user_frames else ""
    return f"{type(error).__name__}: {error}{location}"
