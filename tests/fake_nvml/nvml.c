/* A stand-in for libnvidia-ml.so.1 that reports the simulated cards in $GPULEDGER_SIM_DIR.
 *
 * gpuledger/sim/card.py describes gpuN.card. Beside it, gpuN.faults holds a `struct controls`,
 * which tests change while this library is loaded.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <nvml.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "meminfo.h"

enum { MOST_CARDS = 128, RECORDS = 256, MIG_SLOTS = 16, RESIDENTS = 16, HOST_PIDS = 8, WHOLE = -1 };
enum { COMPUTE = 1, GRAPHICS = 2, MPS = 4 };
#define TRY(call) do { nvmlReturn_t status_ = (call); if (status_) return status_; } while (0)

struct card {
    char magic[8];
    uint64_t capacity_bytes;
    char uuid[48], name[64];
    volatile struct record { uint64_t held_bytes, lag_ns, seen_ns, spare; } records[RECORDS];
};

/* __init__.py mirrors these structures. It and profiles.py say what each field means. */
struct faults {
    uint64_t lost, error, hang, hang_in_lists, crash, init_error, hang_in_init;
    uint64_t unknown_sizes, empty_lists, list_error, lists, drift_bytes, phantoms, compute_mode;
    uint64_t unified, mig, compute_instances, has_list_ns, list_ns;
    char driver[16];
};

struct profile {
    uint64_t given, context_bytes, resting_bytes, reserved_bytes, list_ns;
    uint64_t unified, mig, compute_instances;
    char driver[16];
};

struct controls {
    uint64_t inits, totals, list_calls[3], list_ns;
    uint64_t locked_until_ns, host_bytes, host_pids[HOST_PIDS]; /* GPU 0's count */
    struct faults faults;
    struct profile profile;
    struct resident { uint64_t pid, lists, used_bytes; } residents[RESIDENTS];
};

struct nvmlDevice_st { struct gpu *gpu; int slot; };

static struct gpu {
    int fd, seen_lost;
    const struct card *card;
    volatile struct controls *controls;
    volatile struct faults *faults;
    struct nvmlDevice_st whole, slots[MIG_SLOTS];
} gpus[MOST_CARDS];
static unsigned gpu_count, users;

static uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

static void sleep_until(uint64_t ns) {
    struct timespec end = {ns / 1000000000, ns % 1000000000};
    while (now_ns() < ns && clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL) == EINTR) {}
}

static void hang_while(volatile uint64_t *flag) {
    while (*flag) sleep_until(now_ns() + 10000000);
}

/* Books the driver's lock for this long after the last booking, and returns when that time ends.
 * All cards and processes share the lock. A booking ends by itself, so a caller that hangs or is
 * killed cannot keep it. */
static uint64_t book_lock(uint64_t ns) {
    volatile uint64_t *locked_until_ns = &gpus[0].controls->locked_until_ns;
    uint64_t booked, end;
    do {
        uint64_t now = now_ns();
        booked = *locked_until_ns;
        end = (booked > now ? booked : now) + ns;
    } while (ns && !__sync_bool_compare_and_swap(locked_until_ns, booked, end));
    return end;
}

/* The card's profile, with what its faults override. */
static struct profile habits(const struct gpu *gpu) {
    struct profile profile = gpu->controls->profile;
    struct faults faults = *gpu->faults;
    if (!profile.given) profile = (struct profile)DEFAULT_PROFILE;
    if (faults.unified) profile.unified = 1;
    if (faults.mig) profile.mig = faults.mig;
    if (faults.compute_instances) profile.compute_instances = faults.compute_instances;
    if (faults.has_list_ns) profile.list_ns = faults.list_ns;
    if (faults.driver[0]) memcpy(profile.driver, faults.driver, sizeof profile.driver);
    return profile;
}

static void *map_controls(const char *path) {
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    void *map = MAP_FAILED;
    if (fd >= 0 && ftruncate(fd, sizeof(struct controls)) == 0)
        map = mmap(NULL, sizeof(struct controls), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (fd >= 0) close(fd);
    /* A user who may not write the folder gets the default profile and no faults. */
    return map == MAP_FAILED ? calloc(1, sizeof(struct controls)) : map;
}

/* The descriptors stay open: closing one would drop the locks of a process that also allocates. */
static void open_cards(const char *directory) {
    char path[PATH_MAX];
    for (; gpu_count < MOST_CARDS; gpu_count++) {
        struct gpu *gpu = &gpus[gpu_count];
        snprintf(path, sizeof path, "%s/gpu%u.card", directory, gpu_count);
        if ((gpu->fd = open(path, O_RDONLY | O_CLOEXEC)) < 0) return;
        gpu->card = mmap(NULL, sizeof *gpu->card, PROT_READ, MAP_SHARED, gpu->fd, 0);
        if (gpu->card == MAP_FAILED || strcmp(gpu->card->magic, "GPUSIM1")) abort();
        snprintf(path, sizeof path, "%s/gpu%u.faults", directory, gpu_count);
        gpu->controls = map_controls(path);
        gpu->faults = &gpu->controls->faults;
        gpu->whole = (struct nvmlDevice_st){gpu, WHOLE};
        for (int slot = 0; slot < MIG_SLOTS; slot++)
            gpu->slots[slot] = (struct nvmlDevice_st){gpu, slot};
    }
}

/* Every other MIG slot is empty, as slots are after a real card's instances come and go. */
static int instance_of(nvmlDevice_t device) {
    return device->slot / 2 / habits(device->gpu).compute_instances;
}

static int compute_instance_of(nvmlDevice_t device) {
    return device->slot / 2 % habits(device->gpu).compute_instances;
}

static int exists(nvmlDevice_t device) {
    return device->slot == WHOLE ||
           (device->slot % 2 == 0 && (uint64_t)instance_of(device) < habits(device->gpu).mig);
}

/* What every call on a device goes through. */
static nvmlReturn_t touch(nvmlDevice_t device) {
    if (!users) return NVML_ERROR_UNINITIALIZED;
    if (!device) return NVML_ERROR_INVALID_ARGUMENT;
    struct gpu *gpu = device->gpu;
    hang_while(&gpu->faults->hang);
    if (gpu->faults->crash) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        raise(SIGSEGV);
    }
    if (gpu->faults->lost) gpu->seen_lost = 1;
    if (gpu->seen_lost) return NVML_ERROR_GPU_IS_LOST;
    if (gpu->faults->error) return gpu->faults->error;
    return exists(device) ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

/* The bytes of one record that count on this device, and their owner if it can be seen. */
static uint64_t holding(nvmlDevice_t device, int index, unsigned *pid) {
    struct gpu *gpu = device->gpu;
    const volatile struct record *record = &gpu->card->records[index];
    *pid = 0;
    if (!record->held_bytes) return 0;
    if (device->slot != WHOLE && index % (int)(habits(gpu).mig ?: 1) != instance_of(device))
        return 0;
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_len = 1,
                         .l_start = (const volatile char *)record - (const char *)gpu->card};
    if (fcntl(gpu->fd, F_OFD_GETLK, &lock)) abort();
    if (lock.l_type != F_UNLCK) {
        if (lock.l_pid > 0) *pid = lock.l_pid;
        return record->held_bytes;
    }
    uint64_t seen_ns = record->seen_ns;
    return now_ns() - seen_ns < record->lag_ns ? record->held_bytes : 0;
}

/* A compute instance shares its GPU instance's memory, and lists only its own contexts. */
static int runs_on(nvmlDevice_t device, int index) {
    struct profile profile = habits(device->gpu);
    return device->slot == WHOLE ||
           (int)(index / (profile.mig ?: 1) % profile.compute_instances) == compute_instance_of(device);
}

static uint64_t used_bytes(nvmlDevice_t device) {
    volatile struct controls *controls = device->gpu->controls;
    struct profile profile = habits(device->gpu);
    uint64_t used = profile.resting_bytes, held;
    unsigned pid;
    for (int kind = 0; kind < 3; kind++) used += controls->faults.drift_bytes * controls->list_calls[kind];
    for (int at = 0; at < RESIDENTS; at++) used += controls->residents[at].used_bytes;
    for (int index = 0; index < RECORDS; index++)
        if ((held = holding(device, index, &pid))) used += held + profile.context_bytes;
    return used;
}

static uint64_t anonymous_bytes(uint64_t pid) {
    char path[64];
    unsigned long resident, shared;
    snprintf(path, sizeof path, "/proc/%u/statm", (unsigned)pid);
    FILE *file = pid ? fopen(path, "re") : NULL;
    if (!file) return 0;
    int fields = fscanf(file, "%*u %lu %lu", &resident, &shared);
    fclose(file);
    return fields == 2 ? (resident - shared) * (uint64_t)getpagesize() : 0;
}

int unified_memory(uint64_t *total_bytes, uint64_t *available_bytes) {
    const char *directory = getenv("GPULEDGER_SIM_DIR");
    if (directory && !gpu_count) open_cards(directory);
    if (!gpu_count || !habits(gpus).unified) return 0;
    __sync_fetch_and_add(&gpus->controls->totals, 1);
    uint64_t used = used_bytes(&gpus->whole) + gpus->controls->host_bytes;
    for (int at = 0; at < HOST_PIDS; at++) used += anonymous_bytes(gpus->controls->host_pids[at]);
    *total_bytes = gpus->card->capacity_bytes;
    *available_bytes = used < *total_bytes ? *total_bytes - used : 0;
    return 1;
}

static nvmlReturn_t copy(char *buffer, unsigned length, const char *text) {
    if (strlen(text) >= length) return NVML_ERROR_INSUFFICIENT_SIZE;
    strcpy(buffer, text);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    const char *directory = getenv("GPULEDGER_SIM_DIR");
    if (!directory) return NVML_ERROR_DRIVER_NOT_LOADED;
    if (getenv("NVML_MPS_DEVICE_ENUMERATION")) return NVML_ERROR_NOT_SUPPORTED;
    open_cards(directory);
    for (struct gpu *gpu = gpus; gpu < gpus + gpu_count; gpu++) {
        __sync_fetch_and_add(&gpu->controls->inits, 1);
        hang_while(&gpu->faults->hang_in_init);
        TRY(gpu->faults->init_error);
    }
    users++;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

nvmlReturn_t nvmlShutdown(void) {
    if (!users) return NVML_ERROR_UNINITIALIZED;
    users--;
    return NVML_SUCCESS;
}

const char *nvmlErrorString(nvmlReturn_t result) { return "Stand-in Error"; }

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned length) {
    struct profile profile = gpu_count ? habits(gpus) : (struct profile)DEFAULT_PROFILE;
    return copy(version, length, profile.driver);
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    *count = gpu_count;
    return users ? NVML_SUCCESS : NVML_ERROR_UNINITIALIZED;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    if (index >= gpu_count) return NVML_ERROR_INVALID_ARGUMENT;
    return touch(*device = &gpus[index].whole);
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device) {
    for (unsigned index = 0; index < gpu_count; index++)
        if (!strcmp(uuid, gpus[index].card->uuid)) return nvmlDeviceGetHandleByIndex_v2(index, device);
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned *index) {
    TRY(touch(device));
    *index = device->gpu - gpus;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned length) {
    TRY(touch(device));
    return copy(name, length, device->gpu->card->name);
}

/* An instance's UUID depends on the layout, so a reconfigured card reuses handles, not UUIDs. */
nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned length) {
    TRY(touch(device));
    const char *card = device->gpu->card->uuid;
    char instance[64];
    snprintf(instance, sizeof instance, "MIG-%04x%04x%s", (unsigned)habits(device->gpu).mig,
             device->slot, card + strlen("GPU-01234567"));
    return copy(uuid, length, device->slot == WHOLE ? card : instance);
}

nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t device, nvmlComputeMode_t *mode) {
    TRY(touch(device));
    *mode = device->gpu->faults->compute_mode;
    return NVML_SUCCESS;
}

static nvmlReturn_t measure(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    TRY(touch(device));
    struct profile profile = habits(device->gpu);
    if (profile.unified) return NVML_ERROR_NOT_SUPPORTED;
    if (profile.mig && device->slot == WHOLE) return NVML_ERROR_NO_PERMISSION;
    __sync_fetch_and_add(&device->gpu->controls->totals, 1);
    sleep_until(book_lock(0));
    uint64_t capacity = device->gpu->card->capacity_bytes / (profile.mig ?: 1);
    uint64_t used = used_bytes(device);
    memory->total = capacity + profile.reserved_bytes;
    memory->reserved = profile.reserved_bytes;
    memory->used = used < capacity ? used : capacity;
    memory->free = capacity - memory->used;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    if (users && strverscmp(habits(gpus).driver, "510.39") < 0) return NVML_ERROR_FUNCTION_NOT_FOUND;
    if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    return measure(device, memory);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    nvmlMemory_v2_t v2;
    TRY(measure(device, &v2));
    *memory = (nvmlMemory_t){.total = v2.total, .free = v2.free, .used = v2.used + v2.reserved};
    return NVML_SUCCESS;
}

/* Adds bytes to a process's entry in a list, and returns the list's new length. */
static unsigned enter(nvmlDevice_t device, nvmlProcessInfo_t *found, unsigned length, unsigned pid,
                      uint64_t bytes) {
    unsigned at = 0;
    while (at < length && found[at].pid != pid) at++;
    if (at == length) found[length++] = (nvmlProcessInfo_t){pid, 0, UINT_MAX, UINT_MAX};
    if (device->slot != WHOLE) {
        found[at].gpuInstanceId = instance_of(device);
        found[at].computeInstanceId = compute_instance_of(device);
    }
    found[at].usedGpuMemory = device->gpu->faults->unknown_sizes ? ULLONG_MAX : found[at].usedGpuMemory + bytes;
    return length;
}

static nvmlReturn_t list(nvmlDevice_t device, unsigned kind, unsigned *count, nvmlProcessInfo_t *out) {
    TRY(touch(device));
    volatile struct controls *controls = device->gpu->controls;
    volatile struct faults *faults = &controls->faults;
    uint64_t list_ns = habits(device->gpu).list_ns, done_ns = book_lock(list_ns);
    __sync_fetch_and_add(&controls->list_ns, list_ns);
    __sync_fetch_and_add(&controls->list_calls[__builtin_ctz(kind)], 1);
    sleep_until(done_ns);
    hang_while(&faults->hang_in_lists);
    TRY(faults->list_error);

    nvmlProcessInfo_t found[RESIDENTS + RECORDS];
    unsigned length = 0, room = *count, phantoms = 0, pid;
    for (int at = 0; at < RESIDENTS && !faults->empty_lists; at++) {
        struct resident resident = controls->residents[at];
        if (resident.used_bytes && resident.lists & kind)
            length = enter(device, found, length, resident.pid, resident.used_bytes);
    }
    if (!faults->empty_lists && (faults->lists ?: COMPUTE) & kind) {
        phantoms = faults->phantoms;
        for (int index = 0; index < RECORDS; index++) {
            uint64_t held = holding(device, index, &pid);
            if (held && pid && runs_on(device, index)) length = enter(device, found, length, pid, held);
        }
    }
    *count = phantoms + length;
    if (*count > room) return NVML_ERROR_INSUFFICIENT_SIZE;
    /* No process has a PID above 2^22. */
    for (unsigned at = 0; at < phantoms; at++)
        *out++ = (nvmlProcessInfo_t){(1u << 23) + at, 0, UINT_MAX, UINT_MAX};
    if (length) memcpy(out, found, length * sizeof *found);
    return NVML_SUCCESS;
}

#define LIST(Name, kind) \
    nvmlReturn_t nvmlDeviceGet##Name##RunningProcesses_v3(nvmlDevice_t device, unsigned *count, \
                                                          nvmlProcessInfo_t *out) { \
        return list(device, kind, count, out); \
    }
LIST(Compute, COMPUTE)
LIST(Graphics, GRAPHICS)
LIST(MPSCompute, MPS)

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
    TRY(touch(device));
    *current = *pending = NVML_DEVICE_MIG_ENABLE;
    return habits(device->gpu).mig ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *count) {
    TRY(touch(device));
    *count = habits(device->gpu).mig ? MIG_SLOTS : 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned slot, nvmlDevice_t *mig) {
    TRY(touch(device));
    if (slot >= MIG_SLOTS) return NVML_ERROR_INVALID_ARGUMENT;
    *mig = &device->gpu->slots[slot];
    return exists(*mig) ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t device, unsigned *id) {
    TRY(touch(device));
    *id = instance_of(device);
    return device->slot == WHOLE ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
}

/* gpuledger reads none of the rest. Other monitors do, and would pay for an exception at each
 * missing symbol, which would flatter gpuledger in a comparison. */
#define GAUGE(Name, store, ...) \
    nvmlReturn_t nvmlDeviceGet##Name(nvmlDevice_t device, __VA_ARGS__) { \
        store; \
        return touch(device); \
    }
GAUGE(ClockInfo, *mhz = 1000, nvmlClockType_t type, unsigned *mhz)
GAUGE(DecoderUtilization, *percent = *period = 0, unsigned *percent, unsigned *period)
GAUGE(EncoderUtilization, *percent = *period = 0, unsigned *percent, unsigned *period)
GAUGE(FanSpeed, *percent = 30, unsigned *percent)
GAUGE(PcieThroughput, *rate = 0, nvmlPcieUtilCounter_t counter, unsigned *rate)
GAUGE(PowerManagementLimit, *milliwatts = 300000, unsigned *milliwatts)
GAUGE(PowerUsage, *milliwatts = 20000, unsigned *milliwatts)
GAUGE(Temperature, *celsius = 40, nvmlTemperatureSensors_t sensor, unsigned *celsius)
GAUGE(UtilizationRates, rates->gpu = rates->memory = 0, nvmlUtilization_t *rates)
GAUGE(FieldValues, while (count--) values[count].nvmlReturn = NVML_ERROR_NOT_SUPPORTED,
      int count, nvmlFieldValue_t *values)

nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device, nvmlProcessUtilizationSample_t *samples,
                                             unsigned *count, unsigned long long since) {
    return touch(device) ?: NVML_ERROR_NOT_FOUND; /* no samples: the card is idle */
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *version) {
    *version = 13000;
    return NVML_SUCCESS;
}
