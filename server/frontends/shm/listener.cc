#include "server/frontends/shm/listener.h"

#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <system_error>
#include <utility>
#include <vector>

#include <absl/strings/escaping.h>
#include <absl/strings/str_format.h>

namespace gemvd {
namespace {

// Connections that have shown no ticket yet. One more displaces the oldest.
constexpr size_t kMaxPending = 64;

// Nobody can take a name that they cannot guess.
std::string NewSocketName() {
  const shm::Secret secret = NewSecret();
  return shm::kSocketPrefix + absl::BytesToHexString({secret.data(), secret.size()});
}

RequestCounters& CountersOf(Metrics& metrics, std::string_view method) {
  return *std::ranges::find(metrics.requests, method, &RequestCounters::method);
}

}  // namespace

absl::StatusOr<std::unique_ptr<ShmListener>> ShmListener::Start(Engine& engine, Metrics& metrics,
                                                                const Options& options) {
  std::unique_ptr<ShmListener> listener(new ShmListener(engine, metrics, options));
  const AbstractAddress address(listener->socket_name_);
  if (!listener->socket_ || !listener->wake_event_ ||
      bind(listener->socket_.get(), address.get(), address.size()) != 0 ||
      listen(listener->socket_.get(), SOMAXCONN) != 0) {
    return SystemError(absl::StatusCode::kUnavailable, "cannot listen on an abstract Unix socket");
  }
  listener->acceptor_ = std::thread(&ShmListener::Accept, listener.get());
  pthread_setname_np(listener->acceptor_.native_handle(), "gemvd-accept");
  return listener;
}

ShmListener::ShmListener(Engine& engine, Metrics& metrics, const Options& options)
    : options_(options),
      socket_name_(NewSocketName()),
      socket_(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)),
      wake_event_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      context_{engine,
               metrics,
               CountersOf(metrics, "Gemv"),
               CountersOf(metrics, "FeedForward"),
               RegionBudget(options.budget_bytes),
               PollingPolicy(options.max_spinning, engine.backend().info().name == "cuda")} {}

ShmListener::~ShmListener() {
  stopping_ = true;
  eventfd_write(wake_event_.get(), 1);
  if (acceptor_.joinable()) acceptor_.join();
  const MutexLock lock(mutex_);
  for (Served& served : channels_) served.channel.Abort();
  channels_.clear();
}

absl::StatusOr<Ticket> ShmListener::IssueTicket(TicketHolder holder, uint64_t region_bytes) {
  if (region_bytes != 0 &&
      (region_bytes < shm::kMinRegionBytes || region_bytes > shm::kMaxRegionBytes)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("region_bytes is %d; it must be 0, or from %d to %d", region_bytes,
                        shm::kMinRegionBytes, shm::kMaxRegionBytes));
  }
  return tickets_.Issue(std::move(holder), region_bytes, Clock::now());
}

void ShmListener::WakeAll() {
  const MutexLock lock(mutex_);
  for (Served& served : channels_) served.channel.Wake();
}

void ShmListener::Accept() {
  std::deque<Descriptor> pending;
  while (!stopping_) {
    std::vector<pollfd> watched = {{wake_event_.get(), POLLIN, 0}, {socket_.get(), POLLIN, 0}};
    for (const Descriptor& connection : pending) watched.push_back({connection.get(), POLLIN, 0});
    poll(watched.data(), watched.size(), -1);

    if (eventfd_t count = 0; eventfd_read(wake_event_.get(), &count) == 0) RemoveEnded();
    for (size_t i = 0; i < pending.size(); ++i) {
      if (watched[2 + i].revents != 0) Redeem(std::move(pending[i]));
    }
    std::erase_if(pending, [](const Descriptor& connection) { return !connection; });
    if (watched[1].revents == 0) continue;
    Descriptor connection(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (connection) {
      if (pending.size() == kMaxPending) pending.pop_front();
      pending.push_back(std::move(connection));
    } else {
      // Without a free descriptor the socket stays readable, and this loop would take a core.
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }
}

void ShmListener::Redeem(Descriptor socket) {
  shm::Secret secret;
  if (recv(socket.get(), secret.data(), secret.size(), MSG_DONTWAIT) != std::ssize(secret)) return;
  std::optional<Ticket> ticket = tickets_.Redeem(secret, Clock::now());
  if (!ticket) return;
  if (open_channels_ >= options_.max_channels) {
    return SendGreeting(socket, *ticket,
                        absl::ResourceExhaustedError(absl::StrFormat(
                            "%d channels are open, which is the limit", options_.max_channels)));
  }
  const MutexLock lock(mutex_);
  Served& served = channels_.emplace_back(context_, std::move(socket), *std::move(ticket));
  try {
    served.thread = std::jthread([this, &served] {
      pthread_setname_np(pthread_self(), "gemvd-channel");
      served.channel.Run();
      served.ended = true;
      eventfd_write(wake_event_.get(), 1);
    });
  } catch (const std::system_error&) {
    // The process may have no more threads. The client sees its connection close.
    channels_.pop_back();
  }
  open_channels_ = channels_.size();
}

void ShmListener::RemoveEnded() {
  const MutexLock lock(mutex_);
  channels_.remove_if([](const Served& served) { return served.ended.load(); });
  open_channels_ = channels_.size();
}

}  // namespace gemvd
