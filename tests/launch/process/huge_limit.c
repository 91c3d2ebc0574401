/* Preloaded, this gives a process the open-files limit of containerd 1.x, which only the host's
   root could really grant, and a C library that closes a range one number at a time. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <unistd.h>

enum { LIMIT = 1073741816 };

long sysconf(int name) {
    long (*real)(int) = dlsym(RTLD_NEXT, "sysconf");
    return name == _SC_OPEN_MAX ? LIMIT : real(name);
}

int getdtablesize(void) { return LIMIT; }

int close_range(unsigned first, unsigned last, int flags) {
    errno = ENOSYS;
    return -1;
}

void closefrom(int first) {
    for (int number = first; number < LIMIT; number++) close(number);
}
