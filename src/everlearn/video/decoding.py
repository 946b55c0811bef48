"""Opening and decoding video with PyAV: a recording with its own times, or a live stream."""

import errno
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from threading import Lock
from time import monotonic, sleep
from typing import Any

from everlearn.errors import cause_of, needing

# Named, because FFmpeg also reads playlists, which could lead it to any other file or address.
CLIP_FORMATS = (
    "mov,matroska,avi,mpeg,mpegts,asf,flv,dhav,ogg,mxf,ivf,nut,yuv4mpegpipe,"
    "h264,hevc,m4v,mpegvideo,obu,mjpeg,mpjpeg,jpeg_pipe"
)
# Seconds between the frames that are looked at, since neighbours hardly differ.
FRAME_INTERVAL = 0.1
# A recording's times may be out by this much. More means that it was cut short, or joined.
TIME_SLACK_SECONDS = 1
DEFAULT_FRAME_RATE = 25
# What a decoder with one thread holds: some bytes of its own, and some whole frames. Measured with
# H.264 and H.265 at their usual settings, from 432 lines to 4K.
DECODER_BYTES = 12 * 2**20
DECODER_FRAMES = 12


class VideoFault(Exception):
    """Video cannot be read. Its text is the reason alone, as FFmpeg's would quote a password."""


@dataclass(frozen=True)
class Display:
    """How a stream's frames are meant to be shown. The flips come after the transposing."""

    pixel_aspect: float
    transposed: bool = False
    flip_horizontal: bool = False
    flip_vertical: bool = False

    @classmethod
    def of(cls, stream: Any, first_frame: Any) -> "Display":
        aspect = float(stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1)
        try:
            matrix = first_frame.side_data.get("DISPLAYMATRIX")
        except ValueError:  # PyAV 17 fails on side data that it has no name for
            turns = round(first_frame.rotation / 90) % 4
            return cls(
                aspect,
                transposed=turns in (1, 3),
                flip_horizontal=turns in (2, 3),
                flip_vertical=turns in (1, 2),
            )
        if matrix is None:
            return cls(aspect)
        # It takes the point (x, y) to (ax + cy, bx + dy). PyAV's `rotation` would miss a mirror.
        a, b, _, c, d = memoryview(bytes(matrix)).cast("i")[:5]
        if abs(b) > abs(a):
            return cls(aspect, transposed=True, flip_horizontal=c < 0, flip_vertical=b < 0)
        return cls(aspect, flip_horizontal=a < 0, flip_vertical=d < 0)


@dataclass(frozen=True)
class DecodedFrame:
    """A frame of video that is not yet in RGB. Most of a camera's are never converted."""

    av_frame: Any
    display: Display
    time: float = 0
    """Seconds from the start of the video. A live frame has 0, as the clock tells its time."""
    duration: float = 0
    """Seconds until the next frame."""
    converting: Lock = field(default_factory=Lock, compare=False)
    """PyAV keeps one converter for each frame, which two threads must not use at once."""

    @property
    def nbytes(self) -> int:
        return sum(plane.buffer_size for plane in self.av_frame.planes)


def import_pyav() -> Any:
    with needing("video", "Video"):
        import av
    return av


@contextmanager
def open_container(
    address: str, timeout: tuple[float, float] | None = None, **options: Any
) -> Iterator[Any]:
    """PyAV's container, which has video in it. Any failure of FFmpeg inside becomes `VideoFault`.

    `timeout` is the seconds for opening it, and for each read.
    """
    av = import_pyav()
    if int(av.__version__.split(".")[0]) < 19:  # which would fail on a title that is not UTF-8
        options["metadata_errors"] = "replace"
    start = monotonic()
    opening = True
    try:
        with av.open(address, timeout=timeout, **options) as container:
            opening = False
            if not container.streams.video:
                raise VideoFault("it holds no video")
            if container.streams.best("video").codec_context is None:
                raise VideoFault("FFmpeg has no decoder for its video")
            yield container
            return
    except (av.FFmpegError, OSError) as error:
        # FFmpeg calls a timeout "immediate exit requested", or "invalid data" while opening.
        timed_out = opening and timeout is not None and monotonic() - start >= timeout[0]
        if timed_out or isinstance(error, av.ExitError):
            reason = "it does not answer"
        elif opening and error.errno == errno.EINVAL and address.startswith("file:"):
            reason = "it is no kind of video that everlearn reads"
        else:
            reason = cause_of(error) if error.strerror else type(error).__name__
    # Raised out here, so that FFmpeg's error, with the whole address, is not chained to it.
    raise VideoFault(reason[0].lower() + reason[1:])


def open_clip(path: Path) -> AbstractContextManager[Any]:
    if not path.is_file():  # a pipe would be waited on for ever
        raise VideoFault("it is not a plain file")
    return open_container(f"file:{path}", options={"format_whitelist": CLIP_FORMATS})


def clip_frames(
    path: Path, require_room: Callable[[int], object] | None = None
) -> Generator[DecodedFrame, None, None]:
    """A file's frames. Under a memory cap, `require_room` first checks the decoder's bytes."""
    with open_clip(path) as container:
        decoder = container.streams.best("video").codec_context
        if require_room:
            require_room(_decoder_bytes(decoder))
            decoder.thread_count = 1  # each further thread holds frames of its own
        else:
            decoder.thread_count = 0  # as many as there are cores
        yield from recorded_frames(container)


def _decoder_bytes(decoder: Any) -> int:
    bits_per_pixel = decoder.format.padded_bits_per_pixel if decoder.format else 0
    return DECODER_BYTES + DECODER_FRAMES * decoder.width * decoder.height * bits_per_pixel // 8


def recorded_frames(container: Any) -> Iterator[DecodedFrame]:
    """A recording's frames, one for each interval, and also any that stays for a whole interval."""
    due = 0.0
    for frame in _with_true_durations(_timed_frames(container)):
        if frame.time >= due or frame.duration >= FRAME_INTERVAL:
            due = frame.time + FRAME_INTERVAL - 1e-3  # as times are rounded
            yield frame


def _with_true_durations(frames: Iterator[DecodedFrame]) -> Iterator[DecodedFrame]:
    """Where the rate varies, a frame may stay far longer than the duration that it states."""
    previous = next(frames)
    for frame in frames:
        yield replace(previous, duration=frame.time - previous.time)
        previous = frame
    yield previous


def _timed_frames(container: Any) -> Iterator[DecodedFrame]:
    """Every frame of a recording, timed from its first. It is a fault if some are missing."""
    stream = container.streams.best("video")
    stream.codec_context.thread_type = "AUTO"
    display = None
    origin = 0.0  # on the stream's own clock
    time = end = 0.0  # of the latest frame, from the origin
    for av_frame in _decode_recording(container, stream):
        if display is None:
            display = Display.of(stream, av_frame)
            origin = av_frame.time or 0
            stated_length = _stated_end(container, stream) - origin
        # Raw H.264 has no timestamps, and only its frames' durations give its true rate.
        timestamp = origin + end if av_frame.time is None else av_frame.time
        # The clock goes back where two recordings were joined.
        if timestamp - origin < time - TIME_SLACK_SECONDS:
            origin = timestamp - end
        time = timestamp - origin
        end = time + _stated_duration(stream, av_frame)
        yield DecodedFrame(av_frame, display, time, duration=end - time)
    if display is None:
        raise VideoFault("it has no frames")
    if stated_length - end > TIME_SLACK_SECONDS:
        raise VideoFault(f"it is cut short after {time:.0f} of its {stated_length:.0f} seconds")


def _decode_recording(container: Any, stream: Any) -> Iterator[Any]:
    """PyAV's frames. A recording may start before a keyframe, with packets that do not decode."""
    begun = False
    for packet in _recorded_packets(container, stream):
        try:
            av_frames = packet.decode()
        except import_pyav().FFmpegError:
            if begun and packet.size:  # an empty packet stands for a repeated frame
                raise
            continue
        if av_frames:
            begun = True
        yield from av_frames


def _recorded_packets(container: Any, stream: Any) -> Iterator[Any]:
    """Two formats end with an error even when whole. If cut short, their length shows it."""
    av = import_pyav()
    try:
        yield from container.demux(stream)
    except av.InvalidDataError:
        if container.format.name != "mpjpeg":  # which fails at its own closing boundary
            raise
    except av.ExitError:
        if container.format.name != "rtsp":  # whose server may fall silent, and not hang up
            raise


def _stated_duration(stream: Any, av_frame: Any) -> float:
    stated = (av_frame.duration or 0) * (av_frame.time_base or 0)
    return float(stated or 1 / (stream.guessed_rate or DEFAULT_FRAME_RATE))


def _stated_end(container: Any, stream: Any) -> float:
    """When a recording says that its video ends, on the stream's own clock, or else 0."""
    if stream.duration:
        return float(((stream.start_time or 0) + stream.duration) * stream.time_base)
    # Sound may outlast the picture, so the container's length counts only where there is none.
    if len(container.streams) == 1:
        return float(container.duration or 0) / 1e6
    matroska_tag = re.fullmatch(r"(\d+):(\d+):(\d+\.\d+)", stream.metadata.get("DURATION", ""))
    if not matroska_tag:
        return 0
    hours, minutes, seconds = map(float, matroska_tag.groups())
    return 3600 * hours + 60 * minutes + seconds


def live_frames(container: Any) -> Generator[DecodedFrame | None, None, None]:
    """A live stream's frames, and None for each packet without one, so that a caller can give up.

    Such a packet holds sound, or comes before the first keyframe, or was damaged on its way.
    """
    stream = container.streams.best("video")
    if stream.codec_context.name == "mjpeg":  # or half a picture would be given as a whole one
        stream.codec_context.options = {"err_detect": "explode"}
    display = None
    while True:
        try:
            with closing(container.demux()) as packets:
                # With `map`, no variable holds a packet, which must not outlive a closed camera.
                for av_frames in map(partial(_decode_live, stream), packets):
                    for av_frame in av_frames:
                        display = display or Display.of(stream, av_frame)
                        duration = _stated_duration(stream, av_frame)
                        yield DecodedFrame(av_frame, display, duration=duration)
                    if not av_frames:
                        yield None
            return
        except BlockingIOError:  # a Mac's camera has no frame yet
            sleep(0.01)


def _decode_live(stream: Any, packet: Any) -> list[Any]:
    """PyAV's frames from one packet. They stay valid after the camera is closed."""
    if packet.stream.index != stream.index:
        return []
    try:
        av_frames = packet.decode()
    except import_pyav().FFmpegError:
        return []
    if stream.codec_context.name == "rawvideo":
        # They point into a USB camera's own buffers, which go when it is closed or unplugged.
        # The packet shares those buffers, so this makes a copy.
        for av_frame in av_frames:
            av_frame.make_writable()
    return av_frames
