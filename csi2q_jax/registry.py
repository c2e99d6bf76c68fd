"""Components by name.

A config or a saved model holds a component's name and keyword arguments, never an import path, so
loading one runs only code that the user has registered.
"""

import dataclasses
import functools
import importlib
import importlib.metadata
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from csi2q_jax.errors import InputError
from csi2q_jax.utils.json_values import freeze_json, thaw_json

ENTRY_POINT_GROUP = "csi2q_jax.plugins"
type Factory = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Component:
    """A registered callable with its keyword arguments. It is hashable, so it can be static in jit.

    Attributes:
        name: The name under which `factory` is registered.
        kwargs: Immutable JSON values.
        factory: The class or function.
    """

    name: str
    kwargs: Mapping[str, Any]
    factory: Factory = dataclasses.field(repr=False)

    def __call__(self, *args: Any) -> Any:
        return self.factory(*args, **self.kwargs)

    def to_json(self) -> dict[str, Any]:
        """Returns the name and the keyword arguments, which `Registry.resolve` accepts."""
        return {"name": self.name, "kwargs": thaw_json(self.kwargs)}


class Registry:
    """The components of one kind.

    Args:
        kind: The kind's name in error messages, such as "extractor".
        positional_count: Number of positional arguments that a component is called with.
    """

    def __init__(self, kind: str, positional_count: int = 0) -> None:
        self._kind, self._positional_count = kind, positional_count
        self._factories: dict[str, Factory] = {}
        self._origins: dict[str, str] = {}

    def register(self, name: str, factory: Factory) -> None:
        """Adds a component. A redefinition, as in a notebook, replaces the earlier one.

        Args:
            name: The name that configs and saved models use.
            factory: The class or function.

        Raises:
            InputError: `name` is reserved, or belongs to a component of another module.
        """
        if name in ("", "none") or not callable(factory):
            raise InputError(
                f"Cannot register the {self._kind} {name!r}. Pass a name other than '' and 'none', "
                "and a class or function."
            )
        origin = _get_origin(factory)
        if self._origins.setdefault(name, origin) != origin:
            raise InputError(
                f"{self._origins[name]} and {origin} both register the {self._kind} {name!r}. "
                "Rename one."
            )
        self._factories[name] = factory

    def resolve(self, name: str, kwargs: Mapping[str, Any] | None = None) -> Component:
        """Looks up a component, and imports the installed plugins if it is not registered yet.

        Args:
            name: The registered name.
            kwargs: Keyword arguments, as JSON values.

        Returns:
            The component, bound to `kwargs`.

        Raises:
            InputError: `name` is not registered, or its factory is abstract or does not accept
                `kwargs`.
        """
        if name not in self._factories:
            import_entry_points()
        if name not in self._factories:
            raise InputError(
                f"The {self._kind} {name!r} is not registered. Choose one of "
                f"{', '.join(self._factories)}, or load its plugin with --plugin MODULE (in "
                "Python, import the module first)."
            )
        component = Component(name, freeze_json(kwargs or {}), self._factories[name])
        if missing := sorted(getattr(component.factory, "__abstractmethods__", ())):
            raise InputError(
                f"The {self._kind} {name!r} does not implement {', '.join(missing)}. Define them "
                "in its class."
            )
        try:
            placeholders = [None] * self._positional_count
            inspect.signature(component.factory).bind(*placeholders, **component.kwargs)
        except TypeError as error:
            raise InputError(
                f"The {self._kind} {name!r} cannot be called: {error}. Correct its keyword "
                "arguments."
            ) from None
        return component


EXTRACTORS = Registry("extractor")
FRONT_ENDS = Registry("front end")
AUGMENTATIONS = Registry("augmentation")
LOSSES = Registry("loss", positional_count=2)
SCORERS = Registry("scorer")


def register_extractor(name: str, factory: Factory) -> None:
    """Registers a feature extractor for `model.extractor`.

    Args:
        name: The name that configs and saved models use.
        factory: A linen module class, or a function that returns a module. It is called with
            `model.extractor_kwargs`. The module maps the front end's features, by default
            `[batch, 320, 2]`, to `[batch, features]`.
    """
    EXTRACTORS.register(name, factory)


def register_front_end(name: str, factory: Factory) -> None:
    """Registers a front end for `model.front_end`.

    Args:
        name: The name that configs and saved models use.
        factory: A subclass of `FrontEnd`. It is called with `model.front_end_kwargs`.
    """
    FRONT_ENDS.register(name, factory)


def register_augmentation(name: str, factory: Factory) -> None:
    """Registers an augmentation for `train.augmentation`.

    Args:
        name: The name that configs use.
        factory: A subclass of `Augmentation`. It is called with `train.augmentation_kwargs`.
    """
    AUGMENTATIONS.register(name, factory)


def register_loss(name: str, loss_fn: Factory) -> None:
    """Registers a loss for `train.loss` and `train.pretraining_loss`.

    Args:
        name: The name that configs use.
        loss_fn: A pure function `(outputs, batch, **kwargs) -> (loss, metrics)` of `Outputs`, a
            `Batch` and `train.loss_kwargs`. `metrics` is a dict of scalars for the learning curves.
    """
    LOSSES.register(name, loss_fn)


def register_scorer(name: str, factory: Factory) -> None:
    """Registers an open-set scorer for `openmax.scorer`.

    Args:
        name: The name that configs and saved models use.
        factory: A subclass of `Scorer`. It is called with `openmax.scorer_kwargs`.
    """
    SCORERS.register(name, factory)


def import_entry_points() -> None:
    """Imports the modules that installed packages list in the group `csi2q_jax.plugins`."""
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        import_plugin(entry_point.module)


def import_plugin(module: str) -> None:
    """Imports a module, which registers its components as it runs.

    Args:
        module: A module name, or the path of a .py file.

    Raises:
        InputError: The module, or one that it imports, is not found.
    """
    try:
        if module.endswith(".py"):
            _import_file(Path(module).expanduser())
        elif all(module.split(".")):
            importlib.import_module(module)
        else:
            raise ModuleNotFoundError("not a module name")
    except (ModuleNotFoundError, FileNotFoundError) as error:
        raise InputError(
            f"Cannot import the plugin {module}: {error}. Give the name of an installed module or "
            "the path of a .py file."
        ) from None


def _import_file(path: Path) -> None:
    # The prefix keeps a file such as random.py from replacing the module of that name.
    name = f"csi2q_plugin_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    assert spec is not None and spec.loader is not None
    if name in sys.modules and sys.modules[name].__file__ == spec.origin:
        return
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


def _get_origin(factory: Factory) -> str:
    """Returns the defining file if there is one, as a file can be imported under several names."""
    while isinstance(factory, functools.partial):
        factory = factory.func
    file = getattr(sys.modules.get(factory.__module__), "__file__", None)
    return str(Path(file).resolve()) if file else factory.__module__
