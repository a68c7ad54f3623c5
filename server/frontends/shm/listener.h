// The same-host front end: an abstract Unix socket that turns tickets into channels, each with a
// thread of its own. Anyone on the host can connect, so until a connection shows a ticket it gets
// only a place in a short list.
//
// Thread-safe. The engine and the metrics must outlive it.

#ifndef GEMVD_SERVER_FRONTENDS_SHM_LISTENER_H_
#define GEMVD_SERVER_FRONTENDS_SHM_LISTENER_H_

#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <string>
#include <thread>

#include <absl/status/statusor.h>

#include "base/mutex.h"
#include "base/posix.h"
#include "server/frontends/shm/channel.h"
#include "server/frontends/shm/tickets.h"

namespace gemvd {

class ShmListener {
 public:
  struct Options {
    // For whoever would call Start.
    bool enabled = true;
    // For all regions. A GPU keeps them in RAM; on the CPU, only pages that were used take any.
    uint64_t budget_bytes = uint64_t{4} << 30;
    // Each takes a thread and two descriptors.
    uint32_t max_channels = 256;
    // PollingPolicy's `pairs`. Zero: all sides always sleep.
    uint32_t max_spinning = 0;
  };

  // The channels' requests count as calls of Gemv and FeedForward, which `metrics` must have.
  static absl::StatusOr<std::unique_ptr<ShmListener>> Start(Engine& engine, Metrics& metrics,
                                                            const Options& options);

  // Cancels what it can, and waits for the rest.
  ~ShmListener();

  // Without the leading zero byte.
  const std::string& socket_name() const { return socket_name_; }

  // For a caller that the engine has admitted. Zero bytes: the server chooses.
  absl::StatusOr<Ticket> IssueTicket(TicketHolder holder, uint64_t region_bytes);

  // Call it when the engine begins to drain.
  void WakeAll();

  uint64_t open_channels() const { return open_channels_; }
  uint64_t region_bytes() const { return context_.regions.used_bytes(); }

 private:
  struct Served {
    Served(ChannelContext& context, Descriptor socket, Ticket ticket)
        : channel(context, std::move(socket), std::move(ticket)) {}

    Channel channel;
    std::atomic<bool> ended = false;
    // Last, as it is joined first.
    std::jthread thread;
  };

  ShmListener(Engine& engine, Metrics& metrics, const Options& options);

  void Accept();
  // For a connection that has sent something, or has closed.
  void Redeem(Descriptor socket);
  void RemoveEnded();

  const Options options_;
  const std::string socket_name_;
  const Descriptor socket_;
  // Tells the accepting thread that a channel has ended, or that it should stop.
  const Descriptor wake_event_;
  ChannelContext context_;
  Tickets tickets_;
  std::atomic<uint64_t> open_channels_ = 0;
  std::atomic<bool> stopping_ = false;
  Mutex mutex_;
  std::list<Served> channels_ ABSL_GUARDED_BY(mutex_);
  std::thread acceptor_;
};

}  // namespace gemvd

#endif  // GEMVD_SERVER_FRONTENDS_SHM_LISTENER_H_
