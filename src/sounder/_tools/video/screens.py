"""Where frames go: a window, or a video file."""

import os
import subprocess
import time
from pathlib import Path
from typing import Any

import numpy as np

from sounder._runs import files
from sounder._system import system
from sounder.errors import ConfigError, SounderError, _import_extra

_EVEN_SIDES = "pad=ceil(iw/2)*2:ceil(ih/2)*2"
_PALETTE_PER_FRAME = "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1:dither=none"
_ENCODINGS = {
    ".mp4": f"-vf {_EVEN_SIDES} -c:v libx264 -pix_fmt yuv420p -crf 20 -preset veryfast",
    # Whole frames only: ffmpeg takes differences by palette index, which goes wrong when palettes change.
    ".gif": f"-vf {_PALETTE_PER_FRAME} -gifflags 0",
}
_FASTEST_GIF = 50  # Browsers slow down a GIF whose frames are shorter than 20 ms.


class Closed(BaseException):
    """The window or the encoder is gone. It passes through the environment's `step` as Ctrl-C does."""


class Viewer:
    def __init__(self, title: str, fps: float | None) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        self._pygame: Any = _import_extra("pygame", "video")
        self._title, self._fps, self._due = title, fps, 0.0
        try:
            self._pygame.display.init()
            unseen = self._pygame.display.get_driver() in ("offscreen", "dummy")
        except self._pygame.error:
            unseen = None
        if unseen is None or (unseen and "SDL_VIDEODRIVER" not in os.environ):
            raise ConfigError("There is no screen to open a window on. Record instead, with --video out.mp4.")

    def show(self, frame: np.ndarray, fps: float) -> None:
        pygame, size = self._pygame, frame.shape[1::-1]
        if pygame.display.get_surface() is None:
            pygame.display.set_mode(size)
            pygame.display.set_caption(self._title)
        for event in pygame.event.get():
            if event.type == pygame.QUIT or (event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE):
                raise Closed
        time.sleep(max(0.0, self._due - time.monotonic()))
        self._due = time.monotonic() + 1 / (self._fps or fps)
        pygame.display.get_surface().blit(pygame.image.frombytes(frame.tobytes(), size, "RGB"), (0, 0))
        pygame.display.flip()

    def close(self) -> None:
        self._pygame.display.quit()


class Video:
    """Frames stream to ffmpeg. Closing keeps those so far, and with none leaves any older file alone."""

    def __init__(self, path: Path, fps: float | None) -> None:
        self._suffix = path.suffix.lower()
        if self._suffix not in _ENCODINGS:
            raise ConfigError(f"The video's name must end in .mp4 or .gif, not {path.name!r}.")
        self._ffmpeg = _import_extra("imageio_ffmpeg", "video").get_ffmpeg_exe()
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # Or pygame looks for a screen, and complains.
        self._path, self._fps = path, fps
        self._partial = path.absolute().with_name(f".{os.getpid()}.partial{self._suffix}")
        self._encoder: Any = None
        self._shape: tuple[int, ...] = ()
        self._time, self._written = 0.0, 0
        try:
            if path.is_dir():
                raise IsADirectoryError(0, "It is a folder")
            path.parent.mkdir(parents=True, exist_ok=True)
            self._partial.touch()
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror}.") from error

    def show(self, frame: np.ndarray, fps: float) -> None:
        fps = self._fps or fps
        rate = min(fps, _FASTEST_GIF) if self._suffix == ".gif" else fps
        if self._encoder is None:
            height, width, _ = self._shape = frame.shape
            raw = f"-y -v fatal -f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {rate} -i -"
            words = [self._ffmpeg, *raw.split(), *_ENCODINGS[self._suffix].split(), str(self._partial)]
            self._encoder = system.launch(words, stdin=subprocess.PIPE)  # After Ctrl-C it finishes the file.
        if frame.shape != self._shape:
            raise ConfigError(f"The frames changed size, from {self._shape} to {frame.shape}.")
        self._time += rate / fps
        if self._time > self._written:
            try:
                self._encoder.stdin.write(frame.tobytes())
            except OSError:  # A broken pipe, which Windows calls an invalid argument.
                raise Closed from None
            self._written += 1

    def close(self) -> None:
        try:
            if self._encoder is not None:
                self._encoder.communicate()
                if code := self._encoder.returncode:
                    raise SounderError(
                        f"ffmpeg could not write {self._path} (code {code}). Is the disk full?"
                    )
                files.when_free(self._partial.replace, self._path)
        finally:
            self._partial.unlink(missing_ok=True)
