/* Under LD_PRELOAD, answers the open of /proc/meminfo for a simulated card with unified memory. */
#undef _FORTIFY_SOURCE
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "meminfo.h"

static int simulated_meminfo(uint64_t total_bytes, uint64_t available_bytes) {
    unsigned long long total = total_bytes >> 10, available = available_bytes >> 10;
    int fd = memfd_create("meminfo", MFD_CLOEXEC);
    if (fd < 0) return fd;
    dprintf(fd, "MemTotal: %14llu kB\nMemFree: %15llu kB\nMemAvailable: %10llu kB\n", total,
            available, available);
    lseek(fd, 0, SEEK_SET);
    return fd;
}

int open(const char *path, int flags, ...) {
    uint64_t total_bytes, available_bytes;
    if (!strcmp(path, "/proc/meminfo") && unified_memory(&total_bytes, &available_bytes))
        return simulated_meminfo(total_bytes, available_bytes);
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

int open64(const char *path, int flags, ...) __attribute__((alias("open")));
