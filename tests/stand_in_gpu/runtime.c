// A CUDA runtime that reports an H100, hands out host memory, and launches nothing. It is preloaded in place of NVIDIA's.
#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

// The Python side sets these three.
int stand_in_fault;         // An error that has ended the context, which every later call returns.
int stand_in_launch_error;  // An error that only the next check of a launch returns.
int stand_in_capturing;

static const size_t TOTAL_BYTES = 80L << 30;
static const size_t FREE_BYTES = 3L << 30;  // It is the host's memory, so one allocation must stay modest.
static const size_t ALIGNMENT = 4096, FENCE_BYTES = 1 << 20;
static const int PROCESSORS = 132, SHARED_PER_BLOCK = 232448, SHARED_PER_PROCESSOR = 233472;

static __thread int current_device;
static pid_t owner;

static int device_count(void) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES"), *count = getenv("FAKE_GPUS");
    return visible && !*visible ? 0 : count ? atoi(count) : 1;
}

// As with the real runtime, a process that is forked after the first call cannot use the device.
static cudaError_t initialize(void) {
    if (!owner) owner = getpid();
    if (owner != getpid()) return cudaErrorInitializationError;
    return device_count() ? cudaSuccess : cudaErrorNoDevice;
}

long stand_in_synchronizations;

static cudaError_t synchronize(void) {
    stand_in_synchronizations++;
    return stand_in_capturing ? cudaErrorStreamCaptureUnsupported : stand_in_fault;
}

static cudaError_t allocate(void **memory, size_t bytes) {
    return bytes > FREE_BYTES || posix_memalign(memory, ALIGNMENT, bytes ? bytes : 1) ? cudaErrorMemoryAllocation : 0;
}

// In exclusive-process mode, only the process that holds the lock can use the device.
static cudaError_t make_context(void) {
    static int lock = -1;
    const char *file = getenv("FAKE_EXCLUSIVE");
    if (file && lock < 0) lock = open(file, O_CREAT | O_CLOEXEC, 0600);
    return file && flock(lock, LOCK_EX | LOCK_NB) ? cudaErrorDevicesUnavailable : stand_in_fault;
}

// As under a memory checker, nothing may be read past the end. The memory is never freed, and only 16-byte aligned.
static cudaError_t allocate_fenced(void **memory, size_t bytes) {
    size_t used = (bytes + 15) / 16 * 16, pages = (used + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    char *start = mmap(NULL, pages + FENCE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start, pages, PROT_READ | PROT_WRITE)) return cudaErrorMemoryAllocation;
    *memory = start + pages - used;
    return 0;
}

static void *new_handle(void) {
    static long last = 0x1000;
    return (void *)__atomic_add_fetch(&last, 16, __ATOMIC_RELAXED);
}

// Devices.

cudaError_t cudaGetDeviceCount(int *count) { *count = device_count(); return initialize(); }
cudaError_t cudaGetDevice(int *device) { *device = current_device; return initialize(); }
cudaError_t cudaDriverGetVersion(int *version) { *version = 13000; return 0; }

cudaError_t cudaSetDevice(int device) {
    if (device >= device_count()) return cudaErrorInvalidDevice;
    current_device = device;
    return initialize();
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "NVIDIA H100 (stand-in)",  // The harness names the platform by the words in brackets.
        .major = 9,
        .multiProcessorCount = PROCESSORS,
        .totalGlobalMem = TOTAL_BYTES,
        .l2CacheSize = 50 << 20,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {2147483647, 65535, 65535},
        .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536,
        .sharedMemPerBlock = 49152,
        .sharedMemPerBlockOptin = SHARED_PER_BLOCK,
        .sharedMemPerMultiprocessor = SHARED_PER_PROCESSOR,
    };
    return initialize();
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = 9; break;
    case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
    case cudaDevAttrMultiProcessorCount: *value = PROCESSORS; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = SHARED_PER_BLOCK; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = SHARED_PER_PROCESSOR; break;
    default: *value = 1;
    }
    return 0;
}

// Errors.

cudaError_t cudaPeekAtLastError(void) { return stand_in_fault ? stand_in_fault : stand_in_launch_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = cudaPeekAtLastError();
    stand_in_launch_error = 0;
    return error;
}

// Memory.

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    cudaError_t error = make_context();
    return error ? error : (getenv("FAKE_MEMCHECK") ? allocate_fenced : allocate)(memory, bytes);
}
cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned flags) { return allocate(memory, bytes); }
cudaError_t cudaFree(void *memory) { if (!getenv("FAKE_MEMCHECK")) free(memory); return 0; }
cudaError_t cudaFreeHost(void *memory) { free(memory); return 0; }
cudaError_t cudaMemGetInfo(size_t *left, size_t *total) { *left = FREE_BYTES; *total = TOTAL_BYTES; return stand_in_fault; }

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    memmove(to, from, bytes);
    return synchronize();
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
    memmove(to, from, bytes);
    return stand_in_fault;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
    memset(to, value, bytes);
    return stand_in_fault;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *memory) {
    *attributes = (struct cudaPointerAttributes){.device = current_device};
    return 0;
}

// Streams and events. All work is done by the time that its call returns.

cudaError_t cudaDeviceSynchronize(void) { return synchronize(); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return synchronize(); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return synchronize(); }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0; *greatest = -5; return 0; }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) { *stream = new_handle(); return 0; }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return 0; }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) { return 0; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { *event = new_handle(); return 0; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return stand_in_fault; }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) { return stand_in_fault; }
cudaError_t cudaEventQuery(cudaEvent_t event) { return 0; }
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) { *ms = 0; return 0; }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return 0; }

// Graphs are recorded on the Python side, so torch's C++ is told that nothing is being captured.

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) { return 0; }

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = cudaStreamCaptureStatusNone;
    return 0;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count) {
    return cudaStreamIsCapturing(stream, status);
}

// Launches.

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
    *attributes = (struct cudaFuncAttributes){.binaryVersion = 90, .ptxVersion = 90, .maxThreadsPerBlock = 1024};
    return 0;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int threads,
                                                                   size_t shared, unsigned flags) {
    *blocks = 2;
    return 0;
}

cudaError_t cudaFuncSetAttribute(const void *kernel, enum cudaFuncAttribute attribute, int value) { return 0; }
cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream) { return 0; }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *configuration, const void *kernel, void **arguments) { return 0; }
int __cudaGetKernel(void **kernel, const void *function) { *kernel = (void *)function; return 0; }
int __cudaLaunchKernel(void) { return 0; }
int __cudaPushCallConfiguration(void) { return 0; }
int __cudaPopCallConfiguration(void) { return 0; }
