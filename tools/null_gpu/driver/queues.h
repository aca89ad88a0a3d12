// With values, each stream's work waits in a queue until something waits for it.
#pragma once

#include <deque>

#include "card.h"

namespace null_gpu {
struct Queue {
  std::deque<std::function<void()>> tasks;
  size_t done = 0;
  size_t queued() const { return done + tasks.size(); }
};
inline auto& queues = *new std::map<void*, Queue>;
inline auto& captured = *new std::vector<std::function<void()>>;
// Set while an op's host code runs. Its CPU kernel will do all of the work, so the
// copies that it queues must move nothing.
inline thread_local bool is_muted;

inline void enqueue(void* key, std::function<void()> task) {
  if (!has_values) return;
  LOCKED;
  if (key == capturing)
    captured.push_back(std::move(task));
  else
    queues[key].tasks.push_back(std::move(task));
}

// Runs a stream's first so many tasks. They call Python, so the lock is not held.
inline void finish(void* key, size_t count = SIZE_MAX) {
  while (has_values) {
    std::function<void()> task;
    {
      LOCKED;
      Queue& queue = queues[key];
      if (queue.tasks.empty() || queue.done >= count) return;
      task = std::move(queue.tasks.front());
      queue.tasks.pop_front(), queue.done++;
    }
    task();
  }
}

inline void finish_all() {
  std::vector<void*> keys;
  {
    LOCKED;
    for (auto& each : queues) keys.push_back(each.first);
  }
  for (void* key : keys) finish(key);
}
}  // namespace null_gpu
