"""Whether the program speaks PyTorch, which decides the few calls that mean two things."""

_pytorch = False


def speaks_pytorch() -> bool:
    """Whether `autodist.torch` has been imported."""
    return _pytorch


def speak_pytorch() -> None:
    global _pytorch
    _pytorch = True
