// The state of the imaginary cards: their memory, and a clock for each stream.
#pragma once

#include <dlfcn.h>
#include <driver_types.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

namespace null_gpu {
// The card: an H100's shape, and round figures for its speed.
constexpr double HALF_FLOPS = 700e12, TF32_FLOPS = 350e12, SINGLE_FLOPS = 50e12,
                 LINK_BYTES = 50e9, MEMORY_BYTES = 2.8e12, LAUNCH = 2e-6;
constexpr size_t CONTEXT_BYTES = 600e6, PAGE = 2 << 20;
constexpr int SMS = 132, SHARED_OPT_IN = 232448, MAX_DEVICES = 8;

inline size_t setting(const char* name, size_t otherwise) {
  return getenv(name) ? size_t(atof(getenv(name))) : otherwise;
}
inline size_t capacity() { return setting("NULL_GPU_BYTES", 85029158912); }

struct Counts {
  double matmul_flops, launches, bytes_to_host, bytes_to_device, synchronizations,
      pinned_bytes, seconds;
};
struct Region {
  size_t bytes;
  int device;  // -1 is pinned host memory.
};
struct Event {
  double time = 0;
  int queries = 0;
};
struct Layout {
  int type;
  int64_t rows, columns, batch = 1;
};
struct Graph {
  Counts work;
};
struct Blas {
  void* stream = nullptr;
  int math = 0;
};

inline std::recursive_mutex lock;
#define LOCKED std::lock_guard<std::recursive_mutex> guard(lock)
inline auto& regions = *new std::map<char*, Region>;
// When each stream's queued work ends.
inline auto& clocks = *new std::map<void*, double>;
inline size_t used[MAX_DEVICES];
// The host runs ahead without limit: only a synchronization moves its clock.
inline double host_clock, link_clock[2];
inline void* capturing;
inline unsigned long long capture_id;
inline Counts before_capture;
inline thread_local int device, last_error;

// Python reads this.
extern "C" {
inline Counts null_gpu_counts;
}
inline Counts& counts = null_gpu_counts;

inline int fail(int error) { return last_error = error; }

// Queues work that takes so long on a stream, and on one direction of the link.
inline int run(void* stream, double seconds, double* link = nullptr) {
  LOCKED;
  double& clock = clocks[stream];
  clock = std::max({clock, host_clock, link ? *link : 0}) + std::max(seconds, LAUNCH);
  if (link) *link = clock;
  counts.seconds = std::max(counts.seconds, clock);
  counts.launches++;
  return 0;
}

inline int wait_until(double time) {
  LOCKED;
  counts.synchronizations++;
  host_clock = std::max(host_clock, time);
  return 0;
}

inline int matmul(void* stream, double flops, double rate) {
  LOCKED;
  counts.matmul_flops += flops;
  return run(stream, flops / rate);
}
inline double rate_of(int type, bool tf32) {
  return type ? HALF_FLOPS : tf32 ? TF32_FLOPS : SINGLE_FLOPS;
}
inline int matmul(Blas* blas, int type, double m, double n, double k,
                  double batch = 1) {
  return matmul(blas->stream, 2 * m * n * k * batch, rate_of(type, blas->math == 3));
}

// Device memory is address space that nothing may touch, so it costs the host nothing.
inline char* reserve(size_t bytes, int owner) {
  auto* start =
      (char*)mmap(nullptr, bytes + PAGE, owner < 0 ? PROT_READ | PROT_WRITE : PROT_NONE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) abort();
  start += -uintptr_t(start) % PAGE;
  LOCKED;
  regions[start] = {bytes, owner};
  return start;
}

inline Region release(void* start) {
  LOCKED;
  Region region = regions.at((char*)start);
  regions.erase((char*)start);
  munmap(start, region.bytes);
  return region;
}

inline const Region* region_of(const void* pointer) {
  LOCKED;
  auto after = regions.upper_bound((char*)pointer);
  if (after == regions.begin()) return nullptr;
  --after;
  return pointer < after->first + after->second.bytes ? &after->second : nullptr;
}

inline bool on_device(const void* pointer) {
  auto* region = region_of(pointer);
  return region && region->device >= 0;
}
inline size_t pages(size_t bytes) { return (bytes + PAGE - 1) / PAGE * PAGE; }

// Counts bytes against the current card, unless they do not fit.
inline bool take(size_t bytes) {
  LOCKED;
  if (CONTEXT_BYTES + used[device] + pages(bytes) > capacity()) return false;
  used[device] += pages(bytes);
  return true;
}

}  // namespace null_gpu

using namespace null_gpu;

// Entry points that succeed and do nothing, make an opaque handle, or give a number.
#define NOTHING(name) \
  int name() { return 0; }
#define HANDLE(name)         \
  int name(void** handle) {  \
    *handle = calloc(1, 64); \
    return 0;                \
  }
#define GIVES(name, value) \
  int name(int* out) {     \
    *out = value;          \
    return 0;              \
  }
