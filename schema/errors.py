"""The errors that users see; `delegate` exports them."""

from collections.abc import Iterator
from contextlib import contextmanager


class DelegateError(Exception):
    """The base of every error that this library raises."""


class FormatError(DelegateError):
    """The file is damaged, inconsistent, or not a program."""


class InputError(DelegateError):
    """The caller's values do not fit the program."""


class UnsupportedError(DelegateError):
    """An op, dtype or size cannot run here."""


class DeviceError(DelegateError):
    """There is no usable GPU, or it failed."""


class MissingData(FormatError):
    """The program needs weights from a .ptd file that was not given."""


class OtherBackend(FormatError, UnsupportedError):
    """The file is sound, but was exported for a backend whose data only that backend reads."""


@contextmanager
def host_memory_reported() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise out_of_host_memory(error) from None


def out_of_host_memory(error: MemoryError) -> DeviceError:
    return DeviceError(f"the host is out of memory: {error}".removesuffix(": "))
