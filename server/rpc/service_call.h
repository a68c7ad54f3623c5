// What the calls of gemv.v1.GemvService have in common: the parts of the server that they use, and
// being let in. Nothing of a request is read before its token has been checked.

#ifndef GEMVD_SERVER_RPC_SERVICE_CALL_H_
#define GEMVD_SERVER_RPC_SERVICE_CALL_H_

#include <atomic>
#include <cstdint>
#include <memory>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "kernels/backend.h"
#include "server/base/worker_pool.h"
#include "server/batching/byte_budget.h"
#include "server/batching/dispatcher.h"
#include "server/rpc/call_set.h"
#include "server/rpc/tokens.h"
#include "server/rpc/transport.h"
#include "server/rpc/turnstile.h"
#include "server/telemetry/metrics.h"
#include "server/weights/weights.h"

namespace gemvd {

// Thread-safe, and outlives its calls.
struct Service {
  static constexpr size_t kManagementThreads = 4;

  Backend& backend;
  Weights& weights;
  Dispatcher& dispatcher;
  ByteBudget& queue_budget;
  Metrics& metrics;
  const Tokens& tokens;
  const uint32_t max_uploads;
  const absl::Duration upload_stall_timeout;
  const uint64_t busy_upload_bytes_per_second;

  // Refuses new calls, and has streams send what they owe and end. `calls` tells when all have.
  void BeginDrain() {
    calls.Close();
    streams.WakeAll();
  }

  Turnstile calls;
  CallSet streams;
  // Each upload has a thread to itself, so that slow ones hold up nothing else.
  WorkerPool upload_workers{max_uploads};
  WorkerPool management_workers{kManagementThreads};
  std::atomic<uint32_t> open_uploads = 0;
  std::atomic<uint32_t> open_management_calls = 0;
};

class ServiceCall : public Call {
 protected:
  ServiceCall(Service& service, Method method) : service_(service), method_(method) {}

  // Takes the place of OnStart.
  virtual void OnAdmitted() = 0;

  Service& service() const { return service_; }
  Method method() const { return method_; }

  // Checks the call's token against those that are valid now.
  absl::Status Authorize() const;

  // Counts the call, and finishes it.
  void Conclude(absl::StatusOr<Buffer> reply);

 private:
  void OnStart() final;

  Service& service_;
  const Method method_;
  Turnstile::Pass pass_;
};

// For a unary call whose first Read fails.
absl::Status NoRequestError();

std::shared_ptr<Call> NewGemvCall(Service& service);
std::shared_ptr<Call> NewStreamGemvCall(Service& service);
std::shared_ptr<Call> NewUploadCall(Service& service);
// GetWeight, ListWeights, DeleteWeight or GetServerInfo.
std::shared_ptr<Call> NewManagementCall(Service& service, Method method);

}  // namespace gemvd

#endif  // GEMVD_SERVER_RPC_SERVICE_CALL_H_
