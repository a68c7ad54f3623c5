// Decides which sides of the channels poll rather than sleep. Polling spares a wake-up, which costs
// more than a GPU's kernel does, but it takes a core. `pairs` is how many channels may have both
// sides poll. By the number of channels that have requests in flight:
//
//   up to `pairs`         a channel's thread and its client poll
//   up to 4 * `pairs`     with a GPU, only the client does, so that a lane need not wake it
//   more                  both sleep
//
// With an H200, 16 cores and 16 busy clients, the middle step raises their tokens a second by a
// quarter. Kernels on the CPU need those cores, and would lose as much. Thread-safe.

#ifndef GEMVD_SERVER_FRONTENDS_SHM_POLLING_H_
#define GEMVD_SERVER_FRONTENDS_SHM_POLLING_H_

#include <atomic>
#include <cstdint>
#include <semaphore>

namespace gemvd {

class PollingPolicy {
 public:
  PollingPolicy(uint32_t pairs, bool has_gpu)
      : pairs_(pairs), clients_(has_gpu ? 4 * pairs : pairs), permits_(pairs) {}

  // A channel has got its first request in flight, or lost its last.
  void NoteBusy() { ++busy_; }
  void NoteIdle() { --busy_; }

  bool ClientsPoll() const { return busy_ <= clients_; }
  bool ThreadsPoll() const { return busy_ <= pairs_; }

  // A channel's thread polls only while it holds a permit, since it also does so when idle.
  bool TakePermit() { return permits_.try_acquire(); }
  void ReturnPermit() { permits_.release(); }

 private:
  const uint32_t pairs_;
  const uint32_t clients_;
  std::atomic<uint32_t> busy_ = 0;
  std::counting_semaphore<> permits_;
};

}  // namespace gemvd

#endif  // GEMVD_SERVER_FRONTENDS_SHM_POLLING_H_
