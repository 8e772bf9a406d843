// A Vulkan driver that is lavapipe, but for the fault that a test sets through ctypes.
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

enum { NONE, NO_MEMORY, LOST_ALLOCATING, LOST_SUBMITTING, LOST_WAITING, SKIPS_KERNELS } fault;
enum { OUT_OF_DEVICE_MEMORY = -2, DEVICE_LOST = -4 };

// Every wrapped function takes at most four words.
typedef int (*Call)(void *, void *, void *, void *);
typedef void *(*Lookup)(void *, const char *);

#define WRAP(name, test, result) \
    static Call real_##name;     \
    static int name(void *a, void *b, void *c, void *d) { return (test) ? (result) : real_##name(a, b, c, d); }
#define OFFER(name) \
    if (!strcmp(wanted, "vk" #name)) return real_##name = real, (void *)name;

WRAP(AllocateMemory, fault == NO_MEMORY, OUT_OF_DEVICE_MEMORY)
WRAP(CreateBuffer, fault == LOST_ALLOCATING, DEVICE_LOST)
WRAP(QueueSubmit, fault == LOST_SUBMITTING, DEVICE_LOST)
WRAP(WaitSemaphores, fault == LOST_WAITING, DEVICE_LOST)
WRAP(CmdDispatch, fault == SKIPS_KERNELS, 0)

static Lookup device_lookup;
static void *wrapped(const char *wanted, void *real);
static void *look_up(void *device, const char *name) { return wrapped(name, device_lookup(device, name)); }

static void *wrapped(const char *wanted, void *real) {
    if (!real) return 0;
    if (!strcmp(wanted, "vkGetDeviceProcAddr")) return device_lookup = real, (void *)look_up;
    OFFER(AllocateMemory) OFFER(CreateBuffer) OFFER(QueueSubmit) OFFER(WaitSemaphores) OFFER(CmdDispatch)
    return real;
}

static void *in_lavapipe(const char *name) { return dlsym(dlopen("libvulkan_lvp.so", RTLD_NOW), name); }

void *vk_icdGetInstanceProcAddr(void *instance, const char *name) {
    return wrapped(name, ((Lookup)in_lavapipe(__func__))(instance, name));
}

int vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    return ((int (*)(uint32_t *))in_lavapipe(__func__))(version);
}

void *vk_icdGetPhysicalDeviceProcAddr(void *instance, const char *name) {
    return ((Lookup)in_lavapipe(__func__))(instance, name);
}
