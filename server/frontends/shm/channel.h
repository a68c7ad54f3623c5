// One client's same-host channel, from its greeting to its end. Its thread reads requests from the
// ring and passes them to the engine; whichever thread finishes a request posts its completion.
// Nothing here ever waits for the client.
//
// One thread calls Run, and any may call Wake and Abort.

#ifndef GEMVD_SERVER_FRONTENDS_SHM_CHANNEL_H_
#define GEMVD_SERVER_FRONTENDS_SHM_CHANNEL_H_

#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <string_view>

#include <absl/status/status.h>

#include "base/mutex.h"
#include "base/posix.h"
#include "server/engine/engine.h"
#include "server/frontends/shm/polling.h"
#include "server/frontends/shm/region.h"
#include "server/frontends/shm/request_reader.h"
#include "server/frontends/shm/tickets.h"
#include "server/telemetry/metrics.h"

namespace gemvd {

// What a server's channels share. It must outlive them.
struct ChannelContext {
  Engine& engine;
  Metrics& metrics;
  RequestCounters& gemv_requests;
  RequestCounters& feed_forward_requests;
  RegionBudget regions;
  PollingPolicy polling;
};

// Answers a redeemed ticket. `region` goes with OK.
void SendGreeting(const Descriptor& socket, const Ticket& ticket, const absl::Status& status,
                  const Descriptor& region = Descriptor());

class Channel {
 public:
  Channel(ChannelContext& context, Descriptor socket, Ticket ticket);
  ~Channel();

  // Returns once the client has left, its token is revoked or the engine drains, and the engine has
  // finished with the region. By then the client has been disconnected and the region freed.
  void Run();

  // Makes it notice that the engine is draining.
  void Wake();
  // Ends it without waiting for requests that can be cancelled.
  void Abort();

 private:
  class Request;
  struct Alarm;
  using Requests = std::list<Request>;

  enum class State {
    kServing,
    // It reads no more, and completes what it has.
    kFinishing,
    // It cancels what it has.
    kAborting,
  };

  absl::Status Open();
  State ReadOne();
  State Submit(const shm::Request& entry);
  // All of them, without an id.
  void Cancel(std::optional<uint32_t> id);
  // These sleep until something may have changed, and are false if the client has left.
  bool AwaitRequest();
  bool AwaitCompletion(bool (Channel::*done)() const);
  bool Sleep(uint32_t seen);
  void ChoosePolling();
  void SetSpinning(bool spinning);

  // Any thread calls this, once for each request, and it destroys that.
  void Complete(Requests::iterator request, const shm::Completion& completion);

  bool IsIdle() const { return in_flight_ == 0; }
  bool HasRoom() const;
  shm::Header& header() const { return *reinterpret_cast<shm::Header*>(region_->bytes().data()); }

  ChannelContext& context_;
  const Descriptor socket_;
  const Ticket ticket_;
  // Shared with the engine, which may cut the channel off just as it ends.
  const std::shared_ptr<Alarm> alarm_;

  // Only the channel's own thread changes these.
  Caller caller_;
  std::optional<Region> region_;
  std::optional<RequestReader> reader_;
  bool spinning_ = false;

  Mutex mutex_;
  CondVar idle_;
  Requests running_ ABSL_GUARDED_BY(mutex_);
  uint32_t completed_ ABSL_GUARDED_BY(mutex_) = 0;
  bool wake_on_completion_ ABSL_GUARDED_BY(mutex_) = false;
  // The number of `running_`. It changes under the lock.
  std::atomic<uint32_t> in_flight_ = 0;
};

}  // namespace gemvd

#endif  // GEMVD_SERVER_FRONTENDS_SHM_CHANNEL_H_
