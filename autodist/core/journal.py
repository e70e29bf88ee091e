"""Takes back changes to tensors and to modules' attributes, around a run that nobody asked for."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from autodist.core.context import current, setting

_ABSENT = object()


class Journal:
    """How things were before they changed: the attributes of modules for as long as it lives, and
    the tensors that are written inside `following_writes`. It keeps neither alive."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, str | None], tuple[weakref.ref[Any], Any]] = {}
        current().journals.add(self)

    def following_writes(self) -> setting:
        return setting(on_write=(*current().modes.on_write, self._note))

    def rewind(self) -> None:
        """Puts back all that has changed. To other journals, this is one more change."""
        for (_, name), (reference, old) in list(self._entries.items()):
            if (owner := reference()) is None:
                continue
            if name is None:
                owner._become(old)
                owner._join(old._node)._views(old._view)
                continue
            about_to_set(owner, name)
            if old is _ABSENT:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = old

    def _note(self, owner: Any, name: str | None = None) -> None:
        key, journal = (id(owner), name), weakref.ref(self)

        def forget(_: object) -> None:
            if (alive := journal()) is not None:
                del alive._entries[key]

        if key not in self._entries:
            old = vars(owner).get(name, _ABSENT) if name else owner._snapshot()._views(owner._view)
            self._entries[key] = weakref.ref(owner, forget), old


def about_to_set(module: object, name: str) -> None:
    if journals := current().journals:
        for journal in journals:
            journal._note(module, name)


@contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Whatever the block does to tensors and modules is taken back at its end."""
    context, journal = current(), Journal()
    # Older journals would take this block's changes for the user's.
    others, context.journals = context.journals, weakref.WeakSet([journal])
    with setting(on_write=()):
        try:
            with journal.following_writes():
                yield
        finally:
            journal.rewind()
            context.journals = others
