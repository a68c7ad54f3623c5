// Gemv: one task.

#include <memory>
#include <mutex>
#include <utility>

#include "server/rpc/gemv_task.h"
#include "server/rpc/service_call.h"

namespace gemvd {
namespace {

class GemvCall final : public ServiceCall {
 public:
  explicit GemvCall(Service& service) : ServiceCall(service, Method::kGemv) {}

 private:
  void OnAdmitted() override { Read(); }

  void OnRead(bool ok) override {
    if (!ok) return Conclude(NoRequestError());
    const auto task = std::make_shared<GemvTask>(service(), TakeMessage(), deadline());
    GemvFields fields;
    const absl::Status decoded = DecodeGemvRequest(task->message(), fields);
    task->Admit(decoded, std::move(fields));
    {
      const std::lock_guard lock(mutex_);
      task_ = task;
      if (cancelled_) task->Cancel();
    }
    task->Start([self = shared_from_this()] { self->Wake(); }, PassOnWakeUps);
  }

  void OnWake() override { Conclude(task_->TakeReply(std::nullopt)); }

  // Gives the charge back at once: the dispatcher takes one that lingers for a sign of load.
  void OnFinished() override {
    const std::lock_guard lock(mutex_);
    task_.reset();
  }

  void OnCancel() override {
    const std::lock_guard lock(mutex_);
    cancelled_ = true;
    if (task_) task_->Cancel();
  }

  // Only OnCancel can overlap another method.
  std::mutex mutex_;
  std::shared_ptr<GemvTask> task_;
  bool cancelled_ = false;
};

}  // namespace

std::shared_ptr<Call> NewGemvCall(Service& service) { return std::make_shared<GemvCall>(service); }

}  // namespace gemvd
