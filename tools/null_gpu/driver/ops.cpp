// What the Python side calls for each op, and the poison for blocks of the allocator.
#include <set>

#include "queues.h"

static auto& shared_blocks = *new std::set<void*>;

static void* symbol(const char* library, const char* name) {
  return dlsym(dlopen(library, RTLD_NOW | RTLD_NOLOAD), name);
}

extern "C" {
void null_gpu_mute(int muted) { is_muted = muted; }
void null_gpu_enqueue(int card, void* stream, void (*call)(long, int), long task) {
  bool is_kept = key_of(stream, card) == capturing;
  enqueue(key_of(stream, card), [=] { call(task, is_kept); });
}
// A negative card stands for all of them.
void null_gpu_finish(int card, void* stream) {
  card < 0 ? finish_all() : finish(key_of(stream, card));
}
int null_gpu_is_mapped(void* pointer) { return region_of(pointer) && !on_device(pointer); }
void null_gpu_time_attention(int card, void* stream, double flops, int is_half) {
  LOCKED;
  counts.attention_flops += flops;
  counts.launches--;
  run(key_of(stream, card), flops / (is_half ? model.half_flops : model.single_flops));
}
// For what a kernel reads and writes in the card's memory, and in mapped host memory.
void null_gpu_time_bytes(int card, void* stream, double own, double read, double written,
                         int is_matmul) {
  LOCKED;
  counts.mapped_bytes += read + written;
  counts.mapped_matmuls += is_matmul && read;
  double times[] = {read / model.link_bytes, written / model.link_bytes};
  for (int down : {0, 1})
    if (times[down])
      counts.launches--, run(key_of(stream, card), times[down], &link_clock[down]);
  if (own) counts.launches--, run(key_of(stream, card), own / model.memory_bytes());
}
// Another stream uses this block, so it stays valid for a while after it is freed.
void null_gpu_share(void* block) {
  LOCKED;
  shared_blocks.insert(block);
}

// PyTorch's allocators tell this function of c10 about every block, so it is wrapped.
// Bytes of 0xff are NaN in every floating-point format, and -1 as an integer.
#define REPORT _ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE
#define QUOTE(name) #name
#define NAME(name) QUOTE(name)
void REPORT(void* block, int64_t change, size_t allocated, size_t reserved,
            uint16_t where) {
  static auto* report = (decltype(&REPORT))symbol("libc10.so", NAME(REPORT));
  report(block, change, allocated, reserved, where);
  if (!has_values || !on_device(block)) return;
  static auto* current_stream = (int (*)(int, void**))symbol(
      "libtorch_cuda.so", "aoti_torch_get_current_cuda_stream");
  static auto& streams = *new std::map<void*, void*>;
  void* stream = nullptr;
  current_stream(where >> 8, &stream);
  stream = key_of(stream, where >> 8);
  LOCKED;
  if (change > 0) streams[block] = stream;
  // Code that frees another stream's block orders its reuse in ways that do not show.
  if (!shared_blocks.erase(block) && streams[block] == stream)
    enqueue(streams[block], [=] { memset(block, 0xff, std::abs(change)); });
}
}
