// Preloaded by loader.py: adds 5 ms to every read of a file under $SLOW_FOLDER, as a network file system would.
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static void delay(int descriptor) {
    const char* folder = getenv("SLOW_FOLDER");
    char link[64], path[4096] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (readlink(link, path, sizeof path - 1) > 0 && strncmp(path, folder, strlen(folder)) == 0) usleep(5000);
}

ssize_t read(int descriptor, void* buffer, size_t size) {
    delay(descriptor);
    return syscall(SYS_read, descriptor, buffer, size);
}

ssize_t pread64(int descriptor, void* buffer, size_t size, off64_t offset) {
    delay(descriptor);
    return syscall(SYS_pread64, descriptor, buffer, size, offset);
}
