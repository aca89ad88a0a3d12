// Allocations and copies. With no values, what is read back from a card is zero.
#include <string>

#include "queues.h"

extern "C" {
int cudaMalloc(void** out, size_t bytes) {
  if (!take(bytes)) return fail(cudaErrorMemoryAllocation);
  *out = reserve(pages(bytes + !bytes), device);
  return 0;
}
int cudaFree(void* start) {
  if (start) finish_all();
  LOCKED;
  if (start) {
    Region region = release(start);
    used[region.device] -= region.bytes;
    wait_until(counts.seconds);
  }
  return 0;
}
int cudaMemGetInfo(size_t* free, size_t* total) {
  *total = capacity(), *free = *total - CONTEXT_BYTES - used[device];
  return 0;
}
int cudaHostAlloc(void** out, size_t bytes) {
  LOCKED;
  counts.pinned_bytes += bytes;
  *out = reserve(bytes, -1);
  return 0;
}
int cudaFreeHost(void* start) {
  finish_all();
  LOCKED;
  counts.pinned_bytes -= release(start).bytes;
  return 0;
}
int cudaHostRegister(char* start, size_t bytes) {
  LOCKED;
  counts.pinned_bytes += bytes;
  regions[start] = {bytes, -1};
  return 0;
}
int cudaHostUnregister(char* start) {
  finish_all();
  LOCKED;
  counts.pinned_bytes -= regions.at(start).bytes;
  regions.erase(start);
  return 0;
}
int cudaPointerGetAttributes(cudaPointerAttributes* out, void* pointer) {
  auto* region = region_of(pointer);
  *out = {!region              ? cudaMemoryTypeUnregistered
          : region->device < 0 ? cudaMemoryTypeHost
                               : cudaMemoryTypeDevice,
          region ? std::max(region->device, 0) : -1, pointer, pointer};
  return 0;
}
int cuPointerGetAttribute(void** out, int, void* pointer) {
  *out = pointer;
  return region_of(pointer) ? 0 : cudaErrorInvalidValue;
}
int cuPointerGetAttributes(unsigned count, int* which, void** out, void* pointer) {
  auto* region = region_of(pointer);
  for (unsigned i = 0; i < count; i++) {
    if (which[i] == 3 || which[i] == 4)
      *(void**)out[i] = region ? pointer : nullptr;
    else
      *(int*)out[i] = which[i] != 2 || !region ? 0 : region->device < 0 ? 1 : 2;
  }
  return 0;
}
static void move_bytes(void* to, const void* from, size_t bytes, void* stream) {
  if (region_of(from)) {
    enqueue(key_of(stream), [=] { memmove(to, from, bytes); });
  } else {
    // Pageable memory is read before the call returns.
    std::string staged((const char*)from, bytes);
    enqueue(key_of(stream), [=] { memcpy(to, staged.data(), bytes); });
  }
  if (!region_of(to)) finish(key_of(stream));
}
static int time_copy(void* to, const void* from, size_t bytes, void* stream) {
  LOCKED;
  bool down = on_device(from);
  if (down && on_device(to)) return run(stream, 2 * bytes / model.memory_bytes());
  (down ? counts.bytes_to_host : counts.bytes_to_device) += bytes;
  run(stream, bytes / model.link_bytes, &link_clock[down]);
  return region_of(down ? to : from) || (!down && bytes <= 65536)
             ? 0
             : wait_until(clocks[key_of(stream)]);  // Pageable memory blocks the host.
}
static int copy(void* to, const void* from, size_t bytes, void* stream, bool moves) {
  if (moves)
    move_bytes(to, from, bytes, stream);
  else if (!has_values && !on_device(to) && !on_device(from) && bytes <= PAGE)
    memmove(to, from, bytes);  // Larger ones stay untouched, and take no real memory.
  else if (!on_device(to) && (has_values ? !region_of(to) && bytes <= 8 : bytes <= PAGE))
    memset(to, 0, bytes);
  return time_copy(to, from, bytes, stream);
}
int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, void* stream) {
  return copy(to, from, bytes, stream, has_values && !is_muted);
}
// A storage that was copy-on-write gets its bytes in this way, in the middle of any op.
int cudaMemcpy(void* to, const void* from, size_t bytes) {
  copy(to, from, bytes, nullptr, has_values);
  finish(key_of(nullptr));
  LOCKED;
  return wait_until(clocks[key_of(nullptr)]);
}
int cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                        void* stream) {
  return cudaMemcpyAsync(to, from, bytes, 0, stream);
}
int cudaMemsetAsync(void* start, int byte, size_t bytes, void* stream) {
  if (!is_muted) enqueue(key_of(stream), [=] { memset(start, byte, bytes); });
  return run(stream, bytes / model.memory_bytes());
}
NOTHING(cudaMemset)
NOTHING(cudaMemcpyToSymbol)
HANDLE(cudaGetSymbolAddress)

// expandable_segments
int cuMemGetAllocationGranularity(size_t* out) {
  *out = PAGE;
  return 0;
}
int cuMemAddressReserve(void** out, size_t bytes) {
  *out = reserve(bytes, device);
  return 0;
}
int cuMemAddressFree(void* start) {
  finish_all();
  release(start);
  return 0;
}
int cuMemCreate(Region** handle, size_t bytes) {
  if (!take(bytes)) return cudaErrorMemoryAllocation;
  *handle = new Region{pages(bytes), device};
  return 0;
}
int cuMemRelease(Region* handle) {
  LOCKED;
  used[handle->device] -= handle->bytes;
  delete handle;
  return 0;
}
NOTHING(cuMemMap)
NOTHING(cuMemUnmap)
NOTHING(cuMemSetAccess)

// NVML, which the allocator asks about links between cards and about other processes
NOTHING(nvmlInit)
NOTHING(nvmlInit_v2)
NOTHING(nvmlShutdown)
NOTHING(nvmlDeviceGetGpuFabricInfoV)
GIVES(nvmlDeviceGetCount_v2, setting("NULL_GPU_COUNT", 1))
GIVES(nvmlSystemGetCudaDriverVersion_v2, 13000)
int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** card) {
  *card = &counts;
  return 0;
}
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count) {
  *count = 0;
  return 0;
}
int nvmlDeviceGetNvLinkRemoteDeviceType() { return 3; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return 3; }

// backend:cudaMallocAsync, with a pool that packs its blocks and keeps nothing back
static size_t pooled[MAX_DEVICES], pooled_peak[MAX_DEVICES];
static bool resize_pool(int card, size_t bytes) {
  size_t total = used[card] - pages(pooled[card]) + pages(bytes);
  if (CONTEXT_BYTES + total > capacity()) return false;
  used[card] = total, pooled[card] = bytes;
  pooled_peak[card] = std::max(pooled_peak[card], bytes);
  return true;
}
int cudaMallocAsync(void** out, size_t bytes) {
  LOCKED;
  bytes = (bytes + !bytes + 511) / 512 * 512;
  if (!resize_pool(device, pooled[device] + bytes))
    return fail(cudaErrorMemoryAllocation);
  *out = reserve(bytes, device);
  return 0;
}
int cudaFreeAsync(void* start) {
  finish_all();
  LOCKED;
  Region region = release(start);
  resize_pool(region.device, pooled[region.device] - region.bytes);
  return 0;
}
int cudaDeviceGetDefaultMemPool(size_t** pool, int card) {
  *pool = &pooled[card];
  return 0;
}
int cudaMemPoolGetAttribute(size_t* pool, int which, size_t* out) {
  bool is_peak =
      which == cudaMemPoolAttrReservedMemHigh || which == cudaMemPoolAttrUsedMemHigh;
  bool is_used =
      which == cudaMemPoolAttrUsedMemCurrent || which == cudaMemPoolAttrUsedMemHigh;
  size_t bytes = is_peak ? pooled_peak[pool - pooled] : *pool;
  *out = is_used ? bytes : pages(bytes);
  return 0;
}
int cudaMemPoolSetAttribute(size_t* pool, int which) {
  if (which == cudaMemPoolAttrUsedMemHigh) pooled_peak[pool - pooled] = *pool;
  return 0;
}
int cudaDeviceGetGraphMemAttribute(int, int, size_t* out) {
  *out = 0;
  return 0;
}
NOTHING(cudaMemPoolTrimTo)
NOTHING(cudaDeviceSetGraphMemAttribute)
}
