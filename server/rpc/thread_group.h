// Threads that start together, so that any of them may ask what they all have used.

#ifndef GEMVD_SERVER_RPC_THREAD_GROUP_H_
#define GEMVD_SERVER_RPC_THREAD_GROUP_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <latch>
#include <thread>
#include <vector>

namespace gemvd {

class ThreadGroup {
 public:
  // Call it once. Each thread gets its number, from 0, and none runs before all exist.
  void Start(uint32_t count, const std::function<void(uint32_t)>& body);

  // Of the threads that have not yet returned. It must not overlap Join.
  std::chrono::nanoseconds CpuTime();

  void Join() { threads_.clear(); }

 private:
  std::latch all_exist_{1};
  std::vector<std::jthread> threads_;
};

}  // namespace gemvd

#endif  // GEMVD_SERVER_RPC_THREAD_GROUP_H_
