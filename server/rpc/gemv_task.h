// One Gemv request, unary or streamed, from its message to its reply: it finds the weight, or waits
// for its load; charges the queue's budget; and goes through the dispatcher.
//
// Admit, Start and TakeReply are called in that order, by one thread at a time. Cancel is
// thread-safe. Own a task through a shared_ptr; its charge lasts until it is destroyed.

#ifndef GEMVD_SERVER_RPC_GEMV_TASK_H_
#define GEMVD_SERVER_RPC_GEMV_TASK_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "server/batching/job.h"
#include "server/rpc/buffer.h"
#include "server/rpc/gemv_reply.h"
#include "server/rpc/gemv_request.h"
#include "server/rpc/service_call.h"
#include "server/weights/weight.h"

namespace gemvd {

class GemvTask final : private Job, public std::enable_shared_from_this<GemvTask> {
 public:
  GemvTask(Service& service, Buffer message, absl::Time call_deadline);

  Bytes message() const { return message_.bytes(); }

  // Validates `fields`, which were decoded from message() with this status, and prepares all that
  // it can without blocking. A refusal becomes the task's result.
  void Admit(const absl::Status& decoded, GemvFields fields);

  // The memory that the task holds. Only before Start, or after `on_done`.
  uint64_t charge() const;
  // Whether the charge still lacks the reply, whose size the weight decides. Only before Start.
  bool awaits_load() const { return status_.ok() && !weight_; }

  // Calls `on_done` once, on any thread and perhaps before returning, and then destroys it. It must
  // not block, and the task must live until then. An idle server computes on this thread, and then
  // may call `errand` meanwhile.
  void Start(std::function<void()> on_done, const Errand& errand = NoErrand);

  // Hastens `on_done`, unless the device already has the work.
  void Cancel();

  // After `on_done`. A task that has failed keeps only its status, and is no longer charged.
  bool failed() const { return !status_.ok(); }

  // After `on_done`: records the request's duration, and gives its reply. With an id, that is a
  // StreamGemvResponse.
  absl::StatusOr<Buffer> TakeReply(std::optional<uint64_t> stream_id);

 private:
  absl::Status Prepare(WeightHandle weight);
  absl::Status Charge(uint64_t bytes);
  void OnLoaded(absl::StatusOr<WeightHandle> weight);
  void OnSubmitted(absl::Status status);
  void Finish(absl::Status status) override;

  Service& service_;
  const Clock::time_point arrival_ = Clock::now();
  Buffer message_;
  GemvFields fields_;
  WeightHandle weight_;
  std::optional<GemvReply> reply_;
  absl::Status status_;
  std::function<void()> on_done_;
  std::atomic<AcquireTicket> ticket_ = 0;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace gemvd

#endif  // GEMVD_SERVER_RPC_GEMV_TASK_H_
