// Kernels are loaded and counted, but never run.
#include "card.h"

extern "C" {
static thread_local void* configured_stream;
int __cudaPushCallConfiguration(dim3, dim3, size_t, void* stream) {
  configured_stream = stream;
  return 0;
}
int __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void** stream) {
  *stream = configured_stream;
  return 0;
}
int __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, void* stream) {
  return run(stream, 0);
}
int cudaLaunchKernel(void*, dim3, dim3, void**, size_t, void* stream) {
  return run(stream, 0);
}
int cudaLaunchKernelExC(cudaLaunchConfig_t* launch) { return run(launch->stream, 0); }
int cuLaunchKernelEx(cudaLaunchConfig_t* launch) { return run(launch->stream, 0); }
int cuLaunchKernel(void*, int, int, int, int, int, int, int, void* stream) {
  return run(stream, 0);
}
int cuLaunchCooperativeKernel(void*, int, int, int, int, int, int, int, void* stream) {
  return run(stream, 0);
}
void* __cudaRegisterFatBinary() { return &counts; }
NOTHING(__cudaRegisterFatBinaryEnd)
NOTHING(__cudaRegisterFunction)
NOTHING(__cudaRegisterVar)
NOTHING(__cudaUnregisterFatBinary)
int __cudaGetKernel(void** out, void* function) {
  *out = function;
  return 0;
}
int cudaFuncGetAttributes(cudaFuncAttributes* out) {
  *out = {};
  out->maxThreadsPerBlock = 1024, out->numRegs = 32;
  // PyTorch has no code of its own for 8.9, which runs that of 8.6.
  int version = 10 * model.major + model.minor;
  out->ptxVersion = out->binaryVersion = version == 89 ? 86 : version;
  return 0;
}
int cuFuncGetAttribute(int* out, int which) {
  *out = which == 0 ? 1024 : which == 4 ? 32 : 0;
  return 0;
}
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)
GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessor, 2)
GIVES(cuOccupancyMaxActiveClusters, model.sms)
HANDLE(cuModuleLoad)
HANDLE(cuModuleLoadData)
HANDLE(cuModuleLoadDataEx)
HANDLE(cuModuleGetFunction)
HANDLE(cudaLibraryLoadData)
HANDLE(cudaLibraryGetKernel)
NOTHING(cuModuleUnload)
NOTHING(cudaFuncSetAttribute)
NOTHING(cuFuncSetAttribute)
NOTHING(cuFuncSetCacheConfig)
NOTHING(cuTensorMapEncodeTiled)
NOTHING(cuTensorMapEncodeIm2col)
NOTHING(cuLinkAddData_v2)
NOTHING(cuLinkComplete)
NOTHING(cuLinkCreate_v2)
}
