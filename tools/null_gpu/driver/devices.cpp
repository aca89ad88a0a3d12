// The cards and their properties, contexts and errors.
#include "card.h"

static int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY:
      return 1024;
    case cudaDevAttrMaxGridDimX:
      return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ:
      return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return 49152;
    case cudaDevAttrWarpSize:
    case cudaDevAttrMaxBlocksPerMultiprocessor:
      return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor:
      return 65536;
    case cudaDevAttrClockRate:
      return 1980000;
    case cudaDevAttrMultiProcessorCount:
      return SMS;
    case cudaDevAttrMemoryClockRate:
      return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth:
      return 5120;
    case cudaDevAttrL2CacheSize:
      return 50 << 20;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return 2048;
    case cudaDevAttrComputeCapabilityMajor:
      return 9;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return SHARED_OPT_IN + 1024;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return SHARED_OPT_IN;
    case cudaDevAttrMemoryPoolsSupported:
    case cudaDevAttrCooperativeLaunch:
      return 1;
    default:
      return 0;
  }
}

extern "C" {
GIVES(cudaGetDeviceCount, setting("NULL_GPU_COUNT", 1))
GIVES(cuDeviceGetCount, setting("NULL_GPU_COUNT", 1))
GIVES(cudaGetDevice, device)
GIVES(cuCtxGetDevice, device)
GIVES(cudaDeviceCanAccessPeer, 0)
GIVES(cudaDriverGetVersion, 13000)
GIVES(cudaRuntimeGetVersion, 13000)
GIVES(cuDriverGetVersion, 13000)
int cudaSetDevice(int index) {
  device = index;
  return 0;
}
int cuDeviceGet(int* out, int index) {
  *out = index;
  return 0;
}
int cudaDeviceGetAttribute(int* out, int which) {
  *out = attribute(which);
  return 0;
}
int cuDeviceGetAttribute(int* out, int which) {
  *out = attribute(which);
  return 0;
}
int cudaGetDeviceProperties(cudaDeviceProp* p) {
  *p = {};
  strcpy(p->name, "NVIDIA H100 80GB HBM3");
  p->totalGlobalMem = capacity(), p->major = 9, p->multiProcessorCount = SMS,
  p->warpSize = p->maxBlocksPerMultiProcessor = 32;
  p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024,
  p->maxThreadsDim[2] = 64, p->maxThreadsPerMultiProcessor = 2048;
  p->maxGridSize[0] = INT32_MAX, p->maxGridSize[1] = p->maxGridSize[2] = 65535,
  p->regsPerBlock = p->regsPerMultiprocessor = 65536;
  p->sharedMemPerBlock = 49152, p->sharedMemPerBlockOptin = SHARED_OPT_IN,
  p->sharedMemPerMultiprocessor = SHARED_OPT_IN + 1024;
  p->l2CacheSize = 50 << 20, p->memoryBusWidth = 5120,
  p->unifiedAddressing = p->cooperativeLaunch = 1;
  return 0;
}
int cudaGetLastError() {
  int error = last_error;
  last_error = 0;
  return error;
}
int cudaPeekAtLastError() { return last_error; }
int cuGetErrorString(int, const char** text) {
  *text = "error of the null GPU";
  return 0;
}
int cuCtxGetCurrent(void** context) {
  *context = &counts;
  return 0;
}
int cuDevicePrimaryCtxRetain(void** context) {
  *context = &counts;
  return 0;
}
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
  *flags = 0, *active = 1;
  return 0;
}
NOTHING(cuInit)
NOTHING(cuCtxSetCurrent)
NOTHING(cuCtxGetLimit)
NOTHING(cuCtxSetLimit)
NOTHING(cudaProfilerStart)
NOTHING(cudaProfilerStop)
static int unsupported() { return cudaErrorNotSupported; }
int cuGetExportTable() { return unsupported(); }  // NVRTC asks, for its cache.
int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                     unsigned long long, int* status) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name) ?: (void*)unsupported;
  if (status) *status = 0;
  return 0;
}
}
