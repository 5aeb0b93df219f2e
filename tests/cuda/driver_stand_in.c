// As much of the NVIDIA driver as cuDNN needs to build its attention kernels. It loads none and runs none.

#define SUCCEEDS(name) int name(void) { return 0; }
#define MAKES_A_HANDLE(name) int name(void **handle) { *handle = (void *)16; return 0; }

MAKES_A_HANDLE(cuLibraryLoadData) MAKES_A_HANDLE(cuLibraryGetKernel)
int cuDriverGetVersion(int *version) { *version = 13020; return 0; }

SUCCEEDS(cuCtxGetCurrent) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxPopCurrent) SUCCEEDS(cuCtxPushCurrent)
SUCCEEDS(cuDeviceGet) SUCCEEDS(cuDeviceGetCount) SUCCEEDS(cuGetErrorName) SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuKernelGetAttribute) SUCCEEDS(cuKernelGetFunction) SUCCEEDS(cuKernelSetAttribute)
SUCCEEDS(cuLaunchCooperativeKernel) SUCCEEDS(cuLaunchKernel) SUCCEEDS(cuLaunchKernelEx)
SUCCEEDS(cuLibraryLoadFromFile) SUCCEEDS(cuLibraryUnload) SUCCEEDS(cuOccupancyMaxPotentialClusterSize)
SUCCEEDS(cuLinkAddData) SUCCEEDS(cuLinkComplete) SUCCEEDS(cuLinkCreate) SUCCEEDS(cuLinkDestroy) SUCCEEDS(cuStreamGetCtx)
