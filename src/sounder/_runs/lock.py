"""The lock that gives a folder one writer."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from sounder._process import streams
from sounder.errors import ConfigError

_WRITER_SECONDS, _READER_SECONDS = 0.5, 0.02
"""How long each tries for the lock. A reader holds it for a moment, and must not be taken for a writer."""


@contextlib.contextmanager
def _holding(folder: Path, seconds: float) -> Iterator[None]:
    """Hold the folder's lock, or raise a `TimeoutError`."""
    from filelock import FileLock  # It is slow to import, and a run without a folder does not need it.

    # A soft lock would outlive a process that is killed.
    lock = FileLock(folder / ".lock", seconds, fallback_to_soft=False, preserve_lock_file=True)
    with lock.acquire(poll_interval=0.005):
        yield


def is_locked(path: Path) -> bool:
    """Return whether a process is writing to this folder."""
    try:
        if (path / ".lock").exists():
            with _holding(path, _READER_SECONDS):
                pass
    except OSError as error:
        return isinstance(error, TimeoutError)
    return False


@contextlib.contextmanager
def lock_folder(path: Path) -> Iterator[None]:
    """Create the folder and be its only writer. The system releases the lock when this process dies."""
    streams.occupy_descriptors()
    try:
        path.mkdir(parents=True, exist_ok=True)
        (path / ".lock").open("ab").close()
    except OSError as error:
        raise ConfigError(f"Cannot write to the folder {path}: {error.strerror}.") from error
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(_holding(path, _WRITER_SECONDS))
        except TimeoutError:
            raise ConfigError(
                f"Another run is writing to {path}. Wait for it, or choose another folder."
            ) from None
        except (OSError, NotImplementedError) as error:
            logging.getLogger("sounder").warning(
                "sounder: %s cannot be locked (%s), so nothing stops another run from writing there too.",
                path,
                getattr(error.__cause__ or error, "strerror", error),
            )
        yield
