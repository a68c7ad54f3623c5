// StreamGemv: a task for each request, and replies in the order that tasks finish.
//
//   Read -> running_ -> ready_ -> writing_
//
// Reading and writing may go on in two threads at once. Every event updates the state under one
// lock, and then Advance starts whichever operations that allows.

#include <algorithm>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "server/base/errors.h"
#include "server/rpc/gemv_task.h"
#include "server/rpc/service_call.h"

namespace gemvd {
namespace {

// A stream stops reading while its requests hold its window, a share of the queue's budget. That is
// 16 MiB by default, enough for several full batches. It shrinks as the queue fills, to 1 MiB and
// then to a single request, so that streams which never read leave room for other callers.
constexpr uint64_t kWindowsInBudget = 16;
constexpr uint64_t kWindowsInCrowdedBudget = 256;
// A reply's size is unknown until its weight is loaded, and may then be a whole message, so reading
// stops at this many such requests. With two, one request that waits for a load holds up no other.
constexpr uint32_t kMaxUnsizedRequests = 2;
// Errors are not charged to the budget, which may have no room, so they have a limit of their own.
constexpr uint32_t kMaxUnsentErrors = 64;

class StreamGemvCall final : public ServiceCall {
 public:
  explicit StreamGemvCall(Service& service) : ServiceCall(service, Method::kStreamGemv) {}
  ~StreamGemvCall() override { service().streams.Remove(*this); }

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Request {
    uint64_t id;
    std::shared_ptr<GemvTask> task;
    // Its part of `window_used_`.
    uint64_t bytes;
    // Whether `bytes` lack the reply for as long as the request is running.
    bool unsized;
  };
  // Moving a request between lists neither allocates nor invalidates its iterator.
  using Requests = std::list<Request>;

  void OnAdmitted() override {
    service().streams.Add(*this);
    Advance(Lock(mutex_));
  }

  void OnRead(bool ok) override {
    if (!ok) return End(absl::OkStatus());
    if (absl::Status status = Reauthorize(); !status.ok()) return Refuse(std::move(status));
    const auto task = std::make_shared<GemvTask>(service(), TakeMessage(), deadline());
    absl::StatusOr<StreamedGemv> decoded = DecodeStreamGemvRequest(task->message());
    if (!decoded.ok()) return Refuse(decoded.status());
    task->Admit(decoded->status, std::move(decoded->fields));

    Lock lock(mutex_);
    if (ending_) return;
    if (running_.empty()) self_ = shared_from_this();
    const auto request =
        running_.insert(running_.end(), {decoded->id, task, task->charge(), task->awaits_load()});
    if (request->unsized) ++unsized_requests_;
    window_used_ += request->bytes;
    reading_ = false;
    lock.unlock();
    // If the task runs here, reading goes on meanwhile. That hides a system call, and the next
    // request shows the dispatcher that there is more to batch.
    const Errand while_computing = [this] {
      PassOnWakeUps();
      Advance(Lock(mutex_));
    };
    task->Start([this, request] { OnTaskDone(request); }, while_computing);
    Advance(Lock(mutex_));
  }

  // Runs on any thread, often a lane's, so it leaves the reply to a transport thread.
  void OnTaskDone(Requests::iterator request) {
    Lock lock(mutex_);
    window_used_ -= std::exchange(request->bytes, request->task->charge());
    window_used_ += request->bytes;
    if (request->task->failed()) ++unsent_errors_;
    if (request->unsized) --unsized_requests_;
    // A busy writer advances by itself, but reading must not wait for a write that is held up.
    const bool wake = (ready_.empty() && writing_.empty()) || request->unsized;
    ready_.splice(ready_.end(), running_, request);
    // The call must outlive its own lock, and a Wake, before which another task may end.
    const std::shared_ptr<Call> self = wake || running_.empty() ? self_ : nullptr;
    if (running_.empty()) self_.reset();
    lock.unlock();
    if (wake) Wake();
  }

  void OnWake() override { Advance(Lock(mutex_)); }

  // After a failure, the remaining writes fail at once too, which counts and frees their requests.
  void OnWritten(bool /*ok*/) override {
    Lock lock(mutex_);
    window_used_ -= writing_.front().bytes;
    if (writing_.front().task->failed()) --unsent_errors_;
    writing_.clear();
    Advance(std::move(lock));
  }

  void OnCancel() override {
    End(absl::CancelledError());
    std::vector<std::shared_ptr<GemvTask>> tasks;
    Lock lock(mutex_);
    for (const Request& request : running_) tasks.push_back(request.task);
    lock.unlock();
    for (const auto& task : tasks) task->Cancel();
  }

  // For a request that can have no reply of its own.
  void Refuse(absl::Status status) {
    service().metrics.CountRequest(method(), status.code());
    End(std::move(status));
  }

  // Reads no more, and finishes with `status` once every request has its reply.
  void End(absl::Status status) {
    Lock lock(mutex_);
    if (!ending_) ending_ = std::move(status);
    Advance(std::move(lock));
  }

  // Operations start outside the lock, as they may make system calls.
  void Advance(Lock lock) {
    if (!ending_ && service().calls.closed()) ending_ = ShuttingDownError();
    const bool read = !ending_ && !reading_ && HasRoom();
    reading_ |= read;

    Request* write = nullptr;
    if (writing_.empty() && !ready_.empty()) {
      writing_.splice(writing_.end(), ready_, ready_.begin());
      write = &writing_.front();
    }
    const bool more = !ready_.empty();

    const bool finish = ending_ && window_used_ == 0 && !std::exchange(finished_, true);
    lock.unlock();

    if (read) Read();
    if (write) Write(ReplyTo(*write), more);
    if (finish) Finish(*ending_);
  }

  Buffer ReplyTo(const Request& request) {
    absl::StatusOr<Buffer> reply = request.task->TakeReply(request.id);
    service().metrics.CountRequest(method(), reply.status().code());
    return reply.ok() ? *std::move(reply) : EncodeStreamError(request.id, reply.status());
  }

  bool HasRoom() const {
    if (unsized_requests_ >= kMaxUnsizedRequests || unsent_errors_ >= kMaxUnsentErrors)
      return false;
    return window_used_ == 0 || window_used_ < Window();
  }

  uint64_t Window() const {
    const uint64_t used = service().queue_budget.used_bytes();
    const uint64_t limit = service().queue_budget.limit_bytes();
    if (used <= limit / 2) return limit / kWindowsInBudget;
    return used <= limit / 8 * 5 ? limit / kWindowsInCrowdedBudget : 0;
  }

  // A stream must not outlast its token.
  absl::Status Reauthorize() {
    const uint64_t generation = service().tokens.generation();
    if (std::exchange(token_generation_, generation) == generation) return absl::OkStatus();
    return Authorize();
  }

  uint64_t token_generation_ = 0;  // Only OnRead uses it.

  std::mutex mutex_;
  Requests running_;
  // Keeps the call alive while any are running. A reference in each callback would be too large for
  // std::function to hold without allocating.
  std::shared_ptr<Call> self_;
  Requests ready_;
  Requests writing_;  // At most one.
  // Every request counts for something, so this is 0 only when the lists are empty.
  uint64_t window_used_ = 0;
  uint32_t unsized_requests_ = 0;
  uint32_t unsent_errors_ = 0;
  bool reading_ = false;
  // Never changes once it is set.
  std::optional<absl::Status> ending_;
  bool finished_ = false;
};

}  // namespace

std::shared_ptr<Call> NewStreamGemvCall(Service& service) {
  return std::make_shared<StreamGemvCall>(service);
}

}  // namespace gemvd
