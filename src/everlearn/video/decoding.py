"""Decoding video into frames, each with its time."""

import errno
import re
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import monotonic, sleep
from typing import Any

from everlearn.errors import cause_of, needing

# Named, because FFmpeg also reads playlists, which could lead it to any other file or address.
CLIP_FORMATS = (
    "mov,matroska,avi,mpeg,mpegts,asf,flv,dhav,ogg,mxf,ivf,nut,yuv4mpegpipe,"
    "h264,hevc,m4v,mpegvideo,obu,mjpeg,mpjpeg,jpeg_pipe"
)
SECONDS_APART = 0.1
MOST_MISSING_SECONDS = 1
USUAL_RATE = 25
# Measured with H.264 and H.265 at their usual settings, from 432 lines to 4K.
DECODER_BYTES, FRAMES_HELD = 12 * 2**20, 12


class VideoFault(Exception):
    """Its text is the reason alone, since FFmpeg's own messages quote a URL with its password."""


@dataclass(frozen=True)
class Display:
    """How a stream's frames are meant to be shown."""

    pixel_aspect: float
    transposed: bool = False
    flip_across: bool = False
    flip_down: bool = False
    """Both flips come after the transposing."""

    @classmethod
    def of(cls, stream: Any, first: Any) -> "Display":
        aspect = float(stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1)
        try:
            matrix = first.side_data.get("DISPLAYMATRIX")
        except ValueError:  # PyAV 17 fails on side data that it has no name for
            turns = round(first.rotation / 90) % 4
            return cls(aspect, turns in (1, 3), turns in (2, 3), turns in (1, 2))
        if matrix is None:
            return cls(aspect)
        # It takes the point (x, y) to (ax + cy, bx + dy). PyAV's `rotation` would miss a mirror.
        a, b, _, c, d = memoryview(bytes(matrix)).cast("i")[:5]
        if abs(b) > abs(a):
            return cls(aspect, transposed=True, flip_across=c < 0, flip_down=b < 0)
        return cls(aspect, flip_across=a < 0, flip_down=d < 0)


@dataclass(frozen=True)
class DecodedFrame:
    decoded: Any
    """PyAV's."""
    display: Display
    time: float = 0
    """Seconds from the start of the video, or 0 if the clock is to tell."""
    lasts: float = 0
    """Seconds until the next frame."""


def pyav() -> Any:
    with needing("video", "Video"):
        import av
    return av


@contextmanager
def opened(
    address: str, timeout: tuple[float, float] | None = None, **options: Any
) -> Iterator[Any]:
    """A container with video in it. Any failure inside becomes `VideoFault`."""
    av, start, container = pyav(), monotonic(), None
    if int(av.__version__.split(".")[0]) < 19:  # which would fail on a title that is not UTF-8
        options["metadata_errors"] = "replace"
    try:
        with av.open(address, timeout=timeout, **options) as container:
            if not container.streams.video:
                raise VideoFault("it holds no video")
            if container.streams.best("video").codec_context is None:
                raise VideoFault("FFmpeg has no decoder for its video")
            yield container
            return
    except (av.FFmpegError, OSError) as error:
        reason = cause_of(error) if error.strerror else type(error).__name__
        # FFmpeg calls a timeout "immediate exit requested", or "invalid data" while opening.
        late = container is None and timeout and monotonic() - start >= timeout[0]
        if late or isinstance(error, av.ExitError):
            reason = "it does not answer"
        elif container is None and error.errno == errno.EINVAL and address.startswith("file:"):
            reason = "it is no kind of video that everlearn reads"
    raise VideoFault(reason[0].lower() + reason[1:])  # out here, so that nothing is chained to it


def clip_frames(path: Path, *, frugal: bool = False) -> Generator[DecodedFrame, None, None]:
    """A `frugal` decoder has one thread, since each further one holds frames of its own."""
    with _opened_clip(path) as container:
        container.streams.best("video").codec_context.thread_count = 1 if frugal else 0
        yield from recorded_frames(container)


def frugal_bytes(path: Path) -> int:
    """About the most memory that decoding it takes."""
    with _opened_clip(path) as container:
        coder = container.streams.best("video").codec_context
        bits = coder.format.padded_bits_per_pixel if coder.format else 0
        return int(DECODER_BYTES + FRAMES_HELD * coder.width * coder.height * bits // 8)


def _opened_clip(path: Path) -> AbstractContextManager[Any]:
    if not path.is_file():  # a pipe would be waited on for ever
        raise VideoFault("it is not a plain file")
    return opened(f"file:{path}", options={"format_whitelist": CLIP_FORMATS})


def recorded_frames(container: Any) -> Iterator[DecodedFrame]:
    """Those that are worth looking at, since neighbours hardly differ."""
    due = 0.0
    for frame in _with_durations(_timed_frames(container)):
        if frame.time >= due or frame.lasts >= SECONDS_APART:
            due = frame.time + SECONDS_APART - 1e-3
            yield frame


def _with_durations(frames: Iterator[DecodedFrame]) -> Iterator[DecodedFrame]:
    """Where the rate varies, a frame's own duration may be far less than the time that it stays."""
    last = next(frames)
    for frame in frames:
        yield replace(last, lasts=frame.time - last.time)
        last = frame
    yield last


def _timed_frames(container: Any) -> Iterator[DecodedFrame]:
    """Of a recording, which must have one and be whole at its end."""
    stream = container.streams.best("video")
    stream.codec_context.thread_type = "AUTO"
    display, start, time, end = None, 0.0, 0.0, 0.0
    for decoded in _decoded(container, stream):
        if display is None:
            display, start = Display.of(stream, decoded), decoded.time or 0
            left = _stated_end(container, stream) - start
        # Raw H.264 has no times, and only its frames' durations give its true rate.
        stamp = start + end if decoded.time is None else decoded.time
        if stamp - start < time - MOST_MISSING_SECONDS:  # where two recordings were joined
            start = stamp - end
        time = stamp - start
        end = time + _duration(stream, decoded)
        yield DecodedFrame(decoded, display, time, end - time)
    if display is None:
        raise VideoFault("it has no frames")
    if left - end > MOST_MISSING_SECONDS:
        raise VideoFault(f"it is cut short after {time:.0f} of its {left:.0f} seconds")


def _duration(stream: Any, decoded: Any) -> float:
    stated = (decoded.duration or 0) * (decoded.time_base or 0)
    return float(stated or 1 / (stream.guessed_rate or USUAL_RATE))


def _packets(container: Any, stream: Any) -> Iterator[Any]:
    """Two kinds of recording end with an error. One that is cut short shows it by its length."""
    av, kind = pyav(), container.format.name
    try:
        yield from container.demux(stream)
    except av.InvalidDataError:
        if kind != "mpjpeg":  # which fails at its own closing boundary
            raise
    except av.ExitError:
        if kind != "rtsp":  # whose server may fall silent, and not hang up
            raise


def _decoded(container: Any, stream: Any) -> Iterator[Any]:
    """A recording may start before a keyframe, with packets that cannot be decoded."""
    begun = False
    for packet in _packets(container, stream):
        try:
            frames = packet.decode()
        except pyav().FFmpegError:
            if begun and packet.size:  # an empty one stands for a repeated frame
                raise
            continue
        begun = begun or bool(frames)
        yield from frames


def _stated_end(container: Any, stream: Any) -> float:
    """On the stream's own clock, or 0 if the recording does not say."""
    if stream.duration:
        return float(((stream.start_time or 0) + stream.duration) * stream.time_base)
    # Sound may outlast the picture, so the container's length counts only where there is none.
    if len(container.streams) == 1:
        return float(container.duration or 0) / 1e6
    end = re.fullmatch(r"(\d+):(\d+):(\d+\.\d+)", stream.metadata.get("DURATION", ""))  # Matroska's
    return 3600 * int(end[1]) + 60 * int(end[2]) + float(end[3]) if end else 0


def live_frames(container: Any) -> Generator[DecodedFrame | None, None, None]:
    """With None for each packet that gives no frame, so that the caller can give up waiting.

    Such a packet is sound, or comes before the first keyframe, or was damaged on its way.
    """
    stream, display = container.streams.best("video"), None
    if stream.codec_context.name == "mjpeg":  # or half a picture would be given as a whole one
        stream.codec_context.options = {"err_detect": "explode"}
    while True:
        try:
            with closing(container.demux()) as packets:
                # No name holds a packet, which must not outlive a camera that is closed.
                for frames in map(partial(_owned_frames, stream), packets):
                    for decoded in frames:
                        display = display or Display.of(stream, decoded)
                        yield DecodedFrame(decoded, display, lasts=_duration(stream, decoded))
                    if not frames:
                        yield None
            return
        except BlockingIOError:  # a Mac's camera has no frame yet
            sleep(0.01)


def _owned_frames(stream: Any, packet: Any) -> list[Any]:
    if packet.stream.index != stream.index:
        return []
    try:
        frames = packet.decode()
    except pyav().FFmpegError:
        return []
    if stream.codec_context.name == "rawvideo":
        # They point into a USB camera's own buffers, which go when it is closed or unplugged.
        # The packet shares those buffers, so this makes a copy.
        for frame in frames:
            frame.make_writable()
    return frames
