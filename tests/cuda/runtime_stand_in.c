// The few calls of CUDA's runtime that need a body, for onnxruntime's CUDA provider to work with no GPU.
// A device's memory is the host's. The provider's own kernels compute nothing.

#include <driver_types.h>
#include <stdlib.h>
#include <string.h>

static void ignore(const char *event, void *stream, void *to, const void *from, size_t size) {}
void (*listener)(const char *event, void *stream, void *to, const void *from, size_t size) = ignore;

static int is_capturing;
static size_t handles = 0x1000;
#define MAKES_A_HANDLE(name) int name(void **handle) { *handle = (void *)(handles += 16); return 0; }
MAKES_A_HANDLE(cudaStreamCreate) MAKES_A_HANDLE(cudaStreamCreateWithFlags) MAKES_A_HANDLE(cudaEventCreate)
MAKES_A_HANDLE(cudaEventCreateWithFlags)
int cudaGraphInstantiate(void **runnable, void *graph) { *runnable = graph; return 0; }

int cudaMalloc(void **to, size_t size) {
  if (posix_memalign(to, 256, size)) return cudaErrorMemoryAllocation;
  if (size <= 64 << 20) memset(*to, 0, size);  // so that what no kernel computes holds no bad index and no NaN
  return 0;
}

int cudaMallocHost(void **to, size_t size) { return cudaMalloc(to, size); }
int cudaFree(void *address) { free(address); return 0; }
int cudaFreeHost(void *address) { return cudaFree(address); }
int cudaMemsetAsync(void *to, int value, size_t size) { memset(to, value, size); return 0; }

int cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, void *stream) {
  const char *events[] = {"host to host", "host to device", "device to host", "device to device", "any copy"};
  listener(events[kind], stream, to, from, size);
  if (!is_capturing) memmove(to, from, size);
  return 0;
}

int cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, size, kind, 0);
}

int cudaGetDeviceCount(int *count) { *count = 1; return 0; }
int cudaGetDevice(int *device) { *device = 0; return 0; }
int cudaMemGetInfo(size_t *free, size_t *total) { *free = *total = (size_t)1 << 36; return 0; }
const char *cudaGetErrorString(int error) { return "an error of the stand-in"; }

int cudaGetDeviceProperties(struct cudaDeviceProp *gpu, int index) {
  *gpu = (struct cudaDeviceProp){
      .name = "stand-in", .major = 9, .totalGlobalMem = (size_t)1 << 36, .multiProcessorCount = 132, .warpSize = 32,
      .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .sharedMemPerBlock = 48 << 10,
      .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {0x7fffffff, 65535, 65535}};
  return 0;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *kernel) { *kernel = (struct cudaFuncAttributes){.ptxVersion = 90}; return 0; }
int __cudaPopCallConfiguration(void *grid, void *block, size_t *shared, void **stream) { *stream = 0; return 0; }
int __cudaLaunchKernel(void) { listener("stock kernel", 0, 0, 0, 0); return 0; }

int cudaStreamSynchronize(void *stream) { listener("wait", stream, 0, 0, 0); return is_capturing ? cudaErrorStreamCaptureUnsupported : 0; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = is_capturing; return 0; }
int cudaStreamBeginCapture(void *stream) { is_capturing = 1; listener("begin capture", stream, 0, 0, 0); return 0; }
int cudaGraphLaunch(void *graph, void *stream) { listener("replay", stream, graph, 0, 0); return 0; }

int cudaStreamEndCapture(void *stream, void **graph) {
  is_capturing = 0, *graph = (void *)(handles += 16);
  listener("end capture", stream, *graph, 0, 0);
  return 0;
}
