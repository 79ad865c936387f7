/* Fails one call of the program that it is linked into, with the linker's --wrap. Unlike a tracer,
 * that leaves LeakSanitizer working, and spares the calls that libc and OpenMP make.
 *
 * FAULT="KIND N" fails the Nth call of that kind, and "KIND N SIGNAL" raises a signal before it.
 * The kinds are allocation, write, sync, rename and folder. */
#include <cJSON.h>
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

static const char *fault = "";
static long chosen, signal_number;
static atomic_long calls;

static bool fails(const char *kind, int reason) {
    if (strncmp(fault, kind, strlen(kind)) != 0 || ++calls != chosen)
        return false;
    fputs("(injected)\n", stderr);
    if (signal_number) {
        raise((int)signal_number);
        return false;
    }
    errno = reason;
    return true;
}

/* NOLINTBEGIN: the linker chooses these names. */
#define WRAP(kind, reason, failure, type, name, parameters, arguments)  \
    type __real_##name parameters;                                      \
    type __wrap_##name parameters {                                     \
        return fails(kind, reason) ? failure : __real_##name arguments; \
    }

/* clang-format off */
WRAP("allocation", ENOMEM, NULL, void *, malloc, (size_t size), (size))
WRAP("allocation", ENOMEM, NULL, void *, calloc, (size_t count, size_t size), (count, size))
WRAP("allocation", ENOMEM, NULL, void *, realloc, (void *old, size_t size), (old, size))
WRAP("allocation", ENOMEM, NULL, char *, strdup, (const char *text), (text))
WRAP("allocation", ENOMEM, NULL, char *, strndup, (const char *text, size_t size), (text, size))
WRAP("allocation", ENOMEM, Z_MEM_ERROR, int, deflateInit2_,
     (z_streamp z, int level, int method, int bits, int memory, int plan, const char *v, int size),
     (z, level, method, bits, memory, plan, v, size))
WRAP("allocation", ENOMEM, Z_MEM_ERROR, int, uncompress2,
     (Bytef *to, uLongf *room, const Bytef *from, uLong *size), (to, room, from, size))
WRAP("write", ENOSPC, -1, ssize_t, pwrite, (int fd, const void *data, size_t size, off_t at),
     (fd, data, size, at))
WRAP("sync", EIO, -1, int, fsync, (int fd), (fd))
WRAP("rename", EIO, -1, int, rename, (const char *from, const char *to), (from, to))
WRAP("rename", EIO, -1, int, renameat2,
     (int a, const char *from, int b, const char *to, unsigned flags), (a, from, b, to, flags))
WRAP(access(path, F_OK) ? "folder" : "needless", EIO, -1, int, mkdir,
     (const char *path, mode_t mode), (path, mode))
WRAP("folder", EIO, -1, int, remove, (const char *path), (path))
WRAP("folder", EIO, -1, int, rmdir, (const char *path), (path))
/* clang-format on */
/* NOLINTEND */

static void report_calls(void) {
    fprintf(stderr, "(%ld calls)\n", atomic_load(&calls));
}

__attribute__((constructor)) static void read_fault(void) {
    const char *setting = getenv("FAULT");
    if (!setting)
        return;
    char *rest;
    fault = setting;
    chosen = strtol(setting + strcspn(setting, " "), &rest, 10);
    signal_number = strtol(rest, NULL, 10);
    cJSON_InitHooks(&(cJSON_Hooks){__wrap_malloc, free});
    atexit(report_calls);
}
