#include "server/rpc/thread_group.h"

#include <pthread.h>

#include <ctime>

namespace gemvd {

void ThreadGroup::Start(uint32_t count, const std::function<void(uint32_t)>& body) {
  for (uint32_t i = 0; i < count; ++i) {
    threads_.emplace_back([this, body, i] {
      all_exist_.wait();
      body(i);
    });
  }
  all_exist_.count_down();
}

std::chrono::nanoseconds ThreadGroup::CpuTime() {
  std::chrono::nanoseconds total{};
  for (std::jthread& thread : threads_) {
    clockid_t clock{};
    timespec time{};
    if (pthread_getcpuclockid(thread.native_handle(), &clock) == 0) clock_gettime(clock, &time);
    total += std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
  }
  return total;
}

}  // namespace gemvd
