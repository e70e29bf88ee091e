"""The questions that model code asks about TorchScript, which never runs here."""

__all__ = ["is_scripting", "is_tracing"]


def is_scripting() -> bool:
    """Never."""
    return False


def is_tracing() -> bool:
    """Never, not even inside `autodist.to_static`, which sees the eager code's own ops."""
    return False
