// Keeps for a polling thread the completions that it causes itself. Under load most reads and
// writes complete at once. Through the shared queue, each would take that queue's lock and wake
// another thread, which would then contend for the same connection.
//
// gRPC holds back one completion for a thread, so a thread collects after each operation. The C++
// DoThenAsyncNext can collect only once for each event, hence the C functions beneath it.

#ifndef GEMVD_SERVER_RPC_OWN_EVENTS_H_
#define GEMVD_SERVER_RPC_OWN_EVENTS_H_

#include <deque>

#include <grpc/grpc.h>
#include <grpcpp/completion_queue.h>

namespace gemvd {

// Belongs to the thread that constructs it.
class OwnEvents {
 public:
  struct Completion {
    void* tag;
    bool ok;
  };
  enum class Turn { kNext, kLast };

  // After this many, a busy stream waits in the shared queue behind other calls.
  static constexpr int kMostInARow = 128;

  explicit OwnEvents(grpc::CompletionQueue& queue) : queue_(queue.cq()) {}

  // Calls `handle` for `first`, and then for all that is added or collected meanwhile.
  void HandleFrom(Completion first, const auto& handle) {
    handled_ = 0;
    for (pending_.push_back(first); !pending_.empty();) {
      const Completion completion = pending_.front();
      pending_.pop_front();
      ++handled_;
      Hold();
      handle(completion);
      TakeHeld(Turn::kLast);
    }
  }

  // These three are for within `handle`.
  void Add(Completion completion, Turn turn) {
    turn == Turn::kNext ? pending_.push_front(completion) : pending_.push_back(completion);
  }

  void Collect(Turn turn) {
    TakeHeld(turn);
    Hold();
  }

  // Calls `start`, whose completion goes to the shared queue even if it comes at once.
  void StartForOthers(const auto& start) {
    TakeHeld(Turn::kLast);
    start();
    Hold();
  }

 private:
  void Hold() {
    if (handled_ < kMostInARow) grpc_completion_queue_thread_local_cache_init(queue_);
  }

  void TakeHeld(Turn turn) {
    void* tag = nullptr;
    int success = 0;
    if (!grpc_completion_queue_thread_local_cache_flush(queue_, &tag, &success)) return;
    bool ok = success != 0;
    if (static_cast<grpc::internal::CompletionQueueTag*>(tag)->FinalizeResult(&tag, &ok)) {
      Add({tag, ok}, turn);
    }
  }

  grpc_completion_queue* const queue_;
  std::deque<Completion> pending_;
  int handled_ = 0;
};

}  // namespace gemvd

#endif  // GEMVD_SERVER_RPC_OWN_EVENTS_H_
