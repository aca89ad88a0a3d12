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
      return model.khz;
    case cudaDevAttrMultiProcessorCount:
      return model.sms;
    case cudaDevAttrMemoryClockRate:
      return model.memory_khz;
    case cudaDevAttrGlobalMemoryBusWidth:
      return model.bus_bits;
    case cudaDevAttrL2CacheSize:
      return model.l2;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return model.threads;
    case cudaDevAttrComputeCapabilityMajor:
      return model.major;
    case cudaDevAttrComputeCapabilityMinor:
      return model.minor;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return model.shared + 1024;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return model.shared;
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
  strcpy(p->name, model.name);
  p->totalGlobalMem = capacity(), p->major = model.major, p->minor = model.minor,
  p->multiProcessorCount = model.sms,
  p->warpSize = p->maxBlocksPerMultiProcessor = 32;
  p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024,
  p->maxThreadsDim[2] = 64, p->maxThreadsPerMultiProcessor = model.threads;
  p->maxGridSize[0] = INT32_MAX, p->maxGridSize[1] = p->maxGridSize[2] = 65535,
  p->regsPerBlock = p->regsPerMultiprocessor = 65536;
  p->sharedMemPerBlock = 49152, p->sharedMemPerBlockOptin = model.shared,
  p->sharedMemPerMultiprocessor = model.shared + 1024;
  p->l2CacheSize = model.l2, p->memoryBusWidth = model.bus_bits,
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
