// The state of the imaginary cards: their memory, and a clock for each stream.
#pragma once

#include <dlfcn.h>
#include <driver_types.h>
#include <library_types.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

namespace null_gpu {
// A model of card, by its published shape and rates.
struct Model {
  const char *key, *name;
  int major, minor, sms, threads, shared, l2, khz, memory_khz, bus_bits;
  double half_flops, tf32_flops, single_flops, link_bytes;
  double memory_bytes() const { return 2e3 * memory_khz * bus_bits / 8; }
};
constexpr Model MODELS[] = {
    {"h100", "NVIDIA H100 80GB HBM3", 9, 0, 132, 2048, 232448, 50 << 20, 1980000,
     2619000, 5120, 989e12, 495e12, 67e12, 50e9},
    {"rtx4090", "NVIDIA GeForce RTX 4090", 8, 9, 128, 1536, 101376, 72 << 20, 2520000,
     10501000, 384, 165e12, 83e12, 83e12, 25e9},
    {"t4", "Tesla T4", 7, 5, 40, 1024, 65536, 4 << 20, 1590000, 5001000, 256, 65e12,
     8.1e12, 8.1e12, 12e9},
};
inline const Model& find_model() {
  for (const Model& each : MODELS)
    if (!strcmp(each.key, getenv("NULL_GPU_MODEL") ?: "")) return each;
  return MODELS[0];
}
inline const Model& model = find_model();
inline const bool has_values = getenv("NULL_GPU_VALUES");

constexpr double LAUNCH = 2e-6;
constexpr size_t CONTEXT_BYTES = 600e6, PAGE = 2 << 20;
constexpr int MAX_DEVICES = 8;

inline size_t setting(const char* name, size_t otherwise) {
  return getenv(name) ? size_t(atof(getenv(name))) : otherwise;
}
inline size_t capacity() { return setting("NULL_GPU_BYTES", 85029158912); }

struct Counts {
  double matmul_flops, launches, bytes_to_host, bytes_to_device, synchronizations,
      pinned_bytes, seconds, attention_flops, mapped_bytes, mapped_matmuls;
};
struct Region {
  size_t bytes;
  int device;  // -1 is pinned host memory.
};
struct Event {
  double time = 0;
  int queries = 0;
  // Its stream, and how much work had been queued there.
  void* stream = nullptr;
  size_t queued = 0;
};
struct Layout {
  int type;
  int64_t rows, columns, batch = 1;
};
struct Graph {
  Counts work;
  std::vector<std::function<void()>> tasks;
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

// Each card has a default stream of its own.
inline void* key_of(void* stream, int card = device) {
  return stream ?: (void*)intptr_t(16 + card);
}

// Queues work that takes so long on a stream, and on one direction of the link.
inline int run(void* stream, double seconds, double* link = nullptr) {
  LOCKED;
  double& clock = clocks[key_of(stream)];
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
  // A card with no TF32 has no tensor cores for bfloat16 either.
  if (type == CUDA_R_16BF && model.major < 8) return model.single_flops;
  return type ? model.half_flops : tf32 ? model.tf32_flops : model.single_flops;
}
inline int matmul(Blas* blas, int type, double m, double n, double k,
                  double batch = 1) {
  return matmul(blas->stream, 2 * m * n * k * batch, rate_of(type, blas->math == 3));
}

// With no values, nothing may touch device memory, so it costs the host nothing.
inline char* reserve(size_t bytes, int owner) {
  int access = owner < 0 || has_values ? PROT_READ | PROT_WRITE : PROT_NONE;
  auto* start = (char*)mmap(nullptr, bytes + PAGE, access,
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
