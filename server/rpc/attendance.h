// Lets the thread that is working through a call's events take its wake-up too, once it is done.
// Through the shared queue, the wake-up would bring a second thread to the same connection, where
// the two would contend, and replies would leave a few at a time.
//
// Thread-safe and lock-free.

#ifndef GEMVD_SERVER_RPC_ATTENDANCE_H_
#define GEMVD_SERVER_RPC_ATTENDANCE_H_

#include <atomic>
#include <cstdint>

namespace gemvd {

class Attendance {
 public:
  // False if another thread attends already. Otherwise this one must call End.
  [[nodiscard]] bool Begin() { return Change(State::kVacant, State::kAttended); }

  // False if there is nobody to take the wake-up.
  [[nodiscard]] bool LeaveWakeUp() { return Change(State::kAttended, State::kWakeUpLeft); }

  // Whether a wake-up was left, which this thread must now deliver.
  [[nodiscard]] bool End() { return state_.exchange(State::kVacant) == State::kWakeUpLeft; }

 private:
  enum class State : uint8_t { kVacant, kAttended, kWakeUpLeft };

  bool Change(State from, State to) { return state_.compare_exchange_strong(from, to); }

  std::atomic<State> state_ = State::kVacant;
};

}  // namespace gemvd

#endif  // GEMVD_SERVER_RPC_ATTENDANCE_H_
