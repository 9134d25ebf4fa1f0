"""Changes Dagster's behaviour, and fails at start-up where the thing to be changed is gone.

Python would accept an assignment to a name that Dagster no longer reads, or an override of a
method that it no longer calls, and the change would be lost without a word.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import dagster as dg

from dds_pipelines.core.errors import PermanentError

Class = TypeVar("Class", bound=type)


class UnsupportedDagster(PermanentError):
    """The installed Dagster lacks something that this package changes or relies on."""


def require_among(present: Collection[str], wanted: Iterable[str], where: str) -> None:
    """Fail unless each wanted name is present. `where` is the part of Dagster, for the message."""
    if missing := sorted(name for name in wanted if name not in present):
        raise UnsupportedDagster(
            f"Dagster {dg.__version__} has no {', '.join(missing)} in {where}. Install the version "
            'that dds-pipelines pins, or follow "Upgrading Dagster" in docs/dagster.md.'
        )


def require(owner: object, *names: str) -> None:
    """Fail unless a module, class or object of Dagster's has these attributes."""
    require_among(dir(owner), names, getattr(owner, "__name__", type(owner).__name__))


def original(owner: object, name: str) -> Any:
    """An attribute that a patch is going to wrap."""
    require(owner, name)
    return getattr(owner, name)


def patch(owner: object, name: str, replacement: object) -> None:
    """Replace an attribute, which must exist."""
    require(owner, name)
    setattr(owner, name, replacement)


def overrides(*, but: Collection[str] = ()) -> Callable[[Class], Class]:
    """A class decorator: each method, `but` those named, must exist in Dagster's base class."""

    def check(cls: Class) -> Class:
        names = (name for name in vars(cls) if not name.startswith("__") and name not in but)
        require(cls.__bases__[0], *names)
        return cls

    return check
