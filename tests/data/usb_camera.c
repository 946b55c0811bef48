/* A stand-in for the V4L2 camera /dev/video9, loaded with LD_PRELOAD. It shows plain red.
 *
 * CAMERA=unplugged  it vanishes after 20 frames, and shows green once it is opened again
 * CAMERA=short      its fifth frame is cut short, and the later ones are green
 * CAMERA=ribbon     it offers only 10-bit Bayer, as a ribbon camera's node does
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/videodev2.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { WIDTH = 64, HEIGHT = 48, BYTES = WIDTH * HEIGHT * 2, STRIDE = 8192, BUFFERS = 32 };
static int camera = -1, openings, frames, queued[BUFFERS];

static int is(const char *kind) { return !strcmp(getenv("CAMERA"), kind); }
static int fail(int error) { errno = error; return -1; }

int open64(const char *path, int flags, ...) {
    va_list more;
    va_start(more, flags);
    int mode = va_arg(more, int);
    va_end(more);
    if (strcmp(path, "/dev/video9")) return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
    camera = memfd_create("camera", 0);
    openings++, frames = 0;
    memset(queued, 0, sizeof queued);
    return ftruncate(camera, STRIDE * BUFFERS) ? -1 : camera;
}

static int next_frame(struct v4l2_buffer *buffer) {
    static const unsigned char red[] = {91, 100, 91, 211}, green[] = {127, 79, 127, 65};
    unsigned char pixels[BYTES];
    usleep(10000);
    if (++frames > 20 && openings == 1 && is("unplugged")) return fail(ENODEV);
    int changed = openings > 1 || (is("short") && frames > 5);
    for (int at = 0; at < BYTES; at++) pixels[at] = (changed ? green : red)[at % 4];
    for (int at = 0; at < BUFFERS; at++) {
        if (!queued[at]) continue;
        queued[at] = 0;
        buffer->index = at, buffer->timestamp.tv_sec = frames;
        buffer->bytesused = is("short") && frames == 5 ? BYTES / 2 : BYTES;
        return pwrite(camera, pixels, BYTES, at * STRIDE) == BYTES ? 0 : -1;
    }
    return fail(EAGAIN);
}

int ioctl(int file, unsigned long request, void *given) {
    if (file != camera || _IOC_TYPE(request) != 'V') return syscall(SYS_ioctl, file, request, given);
    struct v4l2_pix_format *format = &((struct v4l2_format *)given)->fmt.pix;
    struct v4l2_buffer *buffer = given;
    switch ((unsigned)request) {
    case VIDIOC_QUERYCAP:
        ((struct v4l2_capability *)given)->capabilities = V4L2_CAP_VIDEO_CAPTURE | V4L2_CAP_STREAMING;
        return 0;
    case VIDIOC_G_FMT:
    case VIDIOC_S_FMT:
        format->width = WIDTH, format->height = HEIGHT, format->field = V4L2_FIELD_NONE;
        format->pixelformat = is("ribbon") ? V4L2_PIX_FMT_SRGGB10P : V4L2_PIX_FMT_YUYV;
        return 0;
    case VIDIOC_G_PARM:
        ((struct v4l2_streamparm *)given)->parm.capture.timeperframe = (struct v4l2_fract){1, 30};
        return 0;
    case VIDIOC_REQBUFS:
        ((struct v4l2_requestbuffers *)given)->count = BUFFERS;
        return 0;
    case VIDIOC_QUERYBUF:
        buffer->length = BYTES, buffer->m.offset = buffer->index * STRIDE;
        return 0;
    case VIDIOC_QBUF:
        queued[buffer->index] = 1;
        return 0;
    case VIDIOC_DQBUF:
        return next_frame(buffer);
    default:
        return 0;
    }
}
