// Streams, events and CUDA graphs, which move the clock.
#include "queues.h"

extern "C" {
HANDLE(cudaStreamCreate)
HANDLE(cudaStreamCreateWithFlags)
HANDLE(cudaStreamCreateWithPriority)
NOTHING(cudaStreamDestroy)
int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -5;
  return 0;
}
int cudaStreamGetPriority(void*, int* out) {
  *out = 0;
  return 0;
}
int cudaDeviceSynchronize() {
  finish_all();
  return wait_until(counts.seconds);
}
int cudaStreamSynchronize(void* stream) {
  if (capturing && stream == capturing) return fail(cudaErrorStreamCaptureUnsupported);
  finish(key_of(stream));
  LOCKED;
  return wait_until(clocks[key_of(stream)]);
}
int cudaStreamQuery(void* stream) { return cudaStreamSynchronize(stream); }
int cudaEventCreate(Event** out) {
  *out = new Event;
  return 0;
}
int cudaEventCreateWithFlags(Event** out) { return cudaEventCreate(out); }
int cudaEventDestroy(Event* event) {
  delete event;
  return 0;
}
int cudaEventRecord(Event* event, void* stream) {
  LOCKED;
  stream = key_of(stream);
  *event = {clocks[stream], 0, stream, queues[stream].queued()};
  return 0;
}
int cudaEventRecordWithFlags(Event* event, void* stream) {
  return cudaEventRecord(event, stream);
}
int cudaEventSynchronize(Event* event) {
  finish(event->stream, event->queued);
  return wait_until(event->time);
}
int cudaEventQuery(Event* event) {
  if (event->time > host_clock)
    return ++event->queries > 10000 ? cudaEventSynchronize(event)
                                    : fail(cudaErrorNotReady);
  finish(event->stream, event->queued);
  return 0;
}
int cudaEventElapsedTime(float* ms, Event* start, Event* end) {
  *ms = 5 + (end->time - start->time) * 1e3;
  return 0;
}  // The 5 ms keeps autotuners' loops short.
int cudaStreamWaitEvent(void* stream, Event* event) {
  LOCKED;
  stream = key_of(stream);
  clocks[stream] = std::max(clocks[stream], event->time);
  enqueue(stream, [then = *event] { finish(then.stream, then.queued); });
  return 0;
}
int cudaLaunchHostFunc(void*, void (*function)(void*), void* argument) {
  function(argument);
  return 0;
}

// Graphs
int cudaStreamBeginCapture(void* stream) {
  LOCKED;
  capturing = stream, capture_id++, before_capture = counts;
  return 0;
}
int cudaStreamEndCapture(void*, Graph** out) {
  LOCKED;
  *out = new Graph{{counts.matmul_flops - before_capture.matmul_flops}};
  (*out)->work.seconds = counts.seconds - before_capture.seconds;
  (*out)->tasks.swap(captured);
  capturing = nullptr;
  return 0;
}
int cudaStreamIsCapturing(void* stream, int* status) {
  *status = capturing && stream == capturing;
  return 0;
}
int cudaStreamGetCaptureInfo(void* stream, int* status, unsigned long long* id) {
  if (id) *id = capture_id;
  return cudaStreamIsCapturing(stream, status);
}
int cudaGraphGetNodes(void*, void*, size_t* count) {
  *count = 1;
  return 0;
}
int cudaGraphInstantiateWithFlags(Graph** out, Graph* graph) {
  *out = graph;
  return 0;
}
int cudaGraphLaunch(Graph* graph, void* stream) {
  LOCKED;
  counts.matmul_flops += graph->work.matmul_flops;
  for (auto& task : graph->tasks) enqueue(key_of(stream), task);
  return run(stream, graph->work.seconds);
}
NOTHING(cudaGraphDestroy)
NOTHING(cudaGraphExecDestroy)
NOTHING(cudaThreadExchangeStreamCaptureMode)
}
