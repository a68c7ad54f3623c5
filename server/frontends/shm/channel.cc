#include "server/frontends/shm/channel.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <stop_token>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "proto/shm_wait.h"

namespace gemvd {
namespace {

// Longer than most calls, and than what a busy client does between two. Waking both sides from
// sleep costs more than a GPU's kernel does.
constexpr auto kSpinTime = std::chrono::microseconds(1000);

// Over a century, and far from overflow.
constexpr uint64_t kLongestTimeoutNs = uint64_t{1} << 62;

constexpr uint32_t kTurnsPerLookAtSocket = 4096;

bool HasHungUp(const Descriptor& socket) {
  pollfd watched = {socket.get(), 0, 0};
  return poll(&watched, 1, 0) == 1;
}

}  // namespace

struct Channel::Alarm {
  void Wake() const { eventfd_write(event.get(), 1); }
  void Abort() {
    aborted = true;
    Wake();
  }

  const Descriptor event = Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  std::atomic<bool> aborted = false;
};

// The results go straight into the client's extents.
class Channel::Request final : public ResultSink {
 public:
  Request(Channel& channel, const shm::Request& entry)
      : id(entry.id), channel_(channel), kind_(entry.kind), completion_{.id = id} {}

  absl::StatusOr<uint64_t> BytesFor(const ResultShape& shape,
                                    WeightVersions /*versions*/) const override {
    completion_.count = shape.count;
    completion_.width = shape.width;
    if (memory.results.c.size() >= shape.values() * SizeOf(shape.c_type) &&
        memory.results.rows.size() >= (shape.has_rows ? shape.values() : 0)) {
      return 0;
    }
    completion_.code = shm::kNeedsRoom;
    return absl::OutOfRangeError("");
  }

  ResultMemory Allocate(const ResultShape& shape, WeightVersions versions) override {
    for (const WeightVersion& weight : versions) {
      if (completion_.text_size != 0) AppendText(" ");
      AppendText(weight.version);
    }
    return {.c = memory.results.c.first(shape.values() * SizeOf(shape.c_type)),
            .rows = memory.results.rows.first(shape.has_rows ? shape.values() : 0)};
  }

  // The results are delivered, so the charge goes back whether or not the client reads them.
  void OnDone(absl::Status status, Charge charge) override {
    charge.reset();
    // A request that needs room is counted when it comes again.
    if (completion_.code != shm::kNeedsRoom) {
      completion_.code = status.raw_code();
      if (!status.ok()) {
        completion_.text_size = 0;
        AppendText({status.message().data(), status.message().size()});
      }
      ChannelContext& context = channel_.context_;
      (kind_ == shm::Kind::kFeedForward ? context.feed_forward_requests : context.gemv_requests)
          .Count(status.code());
      context.metrics.shm_requests.Add();
      context.metrics.request_duration.Observe(Clock::now() - arrival);
    }
    channel_.Complete(place, completion_);
  }

  const uint32_t id;
  const Clock::time_point arrival = Clock::now();
  const std::stop_source cancellation;
  Requests::iterator place;
  RequestMemory memory;

 private:
  void AppendText(std::string_view text) {
    const MutableBytes room = memory.text.subspan(completion_.text_size);
    if (room.empty()) return;
    completion_.text_size += text.copy(reinterpret_cast<char*>(room.data()), room.size());
  }

  Channel& channel_;
  const shm::Kind kind_;
  mutable shm::Completion completion_;
};

void SendGreeting(const Descriptor& socket, const Ticket& ticket, const absl::Status& status,
                  const Descriptor& region) {
  shm::Greeting greeting = {.receipt = ticket.receipt,
                            .code = static_cast<uint32_t>(status.raw_code())};
  status.message().copy(greeting.message.data(), greeting.message.size() - 1);
  iovec data = {&greeting, sizeof greeting};
  msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control = {};
  if (region) {
    message.msg_control = control.data();
    message.msg_controllen = control.size();
    cmsghdr* rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    const int number = region.get();
    std::memcpy(CMSG_DATA(rights), &number, sizeof number);
  }
  // Both sides then see the channel end.
  if (sendmsg(socket.get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0) {
    shutdown(socket.get(), SHUT_RDWR);
  }
}

Channel::Channel(ChannelContext& context, Descriptor socket, Ticket ticket)
    : context_(context),
      socket_(std::move(socket)),
      ticket_(std::move(ticket)),
      alarm_(std::make_shared<Alarm>()) {}

Channel::~Channel() = default;

void Channel::Wake() { alarm_->Wake(); }

void Channel::Abort() { alarm_->Abort(); }

absl::Status Channel::Open() {
  if (!alarm_->event) return absl::ResourceExhaustedError("the server is out of file descriptors");
  // The token may have been revoked since the ticket was issued.
  const TicketHolder& holder = ticket_.holder;
  const Credentials credentials = {holder.authorization, holder.certificate, holder.address,
                                   holder.connection};
  const CutOff cut_off = [alarm = alarm_](const absl::Status& /*why*/) { alarm->Abort(); };
  ASSIGN_OR_RETURN(caller_, context_.engine.Admit(credentials, Role::kUser, cut_off));
  ASSIGN_OR_RETURN(RegionBudget::Charge charge, context_.regions.Take(ticket_.region_bytes));
  ASSIGN_OR_RETURN(region_, Region::Create(std::move(charge), context_.engine.backend()));
  reader_.emplace(region_->bytes());
  return absl::OkStatus();
}

void Channel::Run() {
  if (const absl::Status status = Open(); !status.ok()) {
    SendGreeting(socket_, ticket_, status);
  } else {
    SendGreeting(socket_, ticket_, status, std::exchange(region_->file, Descriptor()));
    State state = State::kServing;
    for (uint32_t turn = 1; state == State::kServing; ++turn) {
      state = ReadOne();
      // Whoever keeps the mapping could keep this thread from ever sleeping, and so from the
      // socket.
      if (turn % kTurnsPerLookAtSocket == 0 && HasHungUp(socket_)) state = State::kAborting;
    }
    SetSpinning(false);
    while (state == State::kFinishing && !IsIdle()) {
      if (!AwaitCompletion(&Channel::IsIdle) || alarm_->aborted) state = State::kAborting;
    }
    Cancel(std::nullopt);
    // The lock also waits for the last Complete to let go of the channel.
    const MutexLock lock(mutex_);
    while (!IsIdle()) idle_.Wait(mutex_);
    // So that the client's next request tries the socket, and finds it closed.
    header().request_counters.reader_asleep = 1;
  }
  shutdown(socket_.get(), SHUT_RDWR);
  region_.reset();
  caller_ = {};
}

Channel::State Channel::ReadOne() {
  if (alarm_->aborted) return State::kAborting;
  if (context_.engine.draining()) return State::kFinishing;
  if (!HasRoom()) return AwaitCompletion(&Channel::HasRoom) ? State::kServing : State::kAborting;
  const absl::StatusOr<std::optional<shm::Request>> entry = reader_->Next();
  if (!entry.ok()) return State::kAborting;
  if (!entry->has_value()) return AwaitRequest() ? State::kServing : State::kAborting;
  if ((*entry)->kind != shm::Kind::kCancel) return Submit(**entry);
  Cancel((*entry)->id);
  return State::kServing;
}

Channel::State Channel::Submit(const shm::Request& entry) {
  Requests arrived;
  Request& request = arrived.emplace_back(*this, entry);
  request.place = arrived.begin();
  absl::StatusOr<RequestFields> fields = reader_->Decode(entry, request.memory);
  const absl::Status authorized =
      context_.engine.Reauthorize(ticket_.holder.authorization, caller_);
  if (!authorized.ok()) fields = authorized;
  const bool alone = IsIdle() && !reader_->HasMore();
  {
    const MutexLock lock(mutex_);
    running_.splice(running_.end(), arrived);
    if (in_flight_++ == 0) context_.polling.NoteBusy();
  }
  ChoosePolling();
  if (!fields.ok()) {
    request.OnDone(fields.status(), nullptr);
    return authorized.ok() ? State::kServing : State::kFinishing;
  }
  const std::chrono::nanoseconds timeout(std::min(entry.timeout_ns, kLongestTimeoutNs));
  caller_.deadline = entry.timeout_ns == 0 ? kNever : request.arrival + timeout;
  caller_.cancellation = request.cancellation.get_token();
  context_.engine.Submit(*std::move(fields), caller_, request,
                         alone ? Dispatch::kInlineIfIdle : Dispatch::kQueue);
  return State::kServing;
}

void Channel::Cancel(std::optional<uint32_t> id) {
  // A cancellation may complete its request at once, which takes the lock.
  std::vector<std::stop_source> cancellations;
  {
    const MutexLock lock(mutex_);
    for (const Request& request : running_) {
      if (!id || request.id == *id) cancellations.push_back(request.cancellation);
    }
  }
  for (std::stop_source& cancellation : cancellations) cancellation.request_stop();
}

void Channel::Complete(Requests::iterator request, const shm::Completion& completion) {
  // Freed once the client has been told.
  Requests done;
  const MutexLock lock(mutex_);
  done.splice(done.end(), running_, request);
  if (--in_flight_ == 0) context_.polling.NoteIdle();
  header().completions[completed_ % shm::kMaxInFlight] = completion;
  shm::Post(header().completion_counters, ++completed_, socket_.get());
  if (std::exchange(wake_on_completion_, false)) Wake();
  if (IsIdle()) idle_.NotifyOne();
}

bool Channel::HasRoom() const {
  // A client with all of its requests in flight can still cancel them.
  return IsIdle() || (in_flight_ <= shm::kMaxInFlight && caller_.session->HasRoom());
}

bool Channel::AwaitRequest() {
  const uint32_t seen = reader_->taken();
  if (spinning_ && shm::Spin(header().request_counters, seen, Clock::now() + kSpinTime))
    return true;
  SetSpinning(false);
  return Sleep(seen);
}

bool Channel::AwaitCompletion(bool (Channel::*done)() const) {
  {
    const MutexLock lock(mutex_);
    if ((this->*done)()) return true;
    wake_on_completion_ = true;
  }
  SetSpinning(false);
  return Sleep(header().request_counters.posted);
}

bool Channel::Sleep(uint32_t seen) {
  const shm::Awakening cause =
      shm::Sleep(header().request_counters, seen, kNever, socket_.get(), alarm_->event.get());
  eventfd_t count = 0;
  if (cause == shm::Awakening::kEvent) eventfd_read(alarm_->event.get(), &count);
  return cause != shm::Awakening::kHangUp;
}

void Channel::ChoosePolling() {
  SetSpinning(context_.polling.ThreadsPoll());
  // It stays after the request, as the client's next one will most likely find the same.
  const uint32_t spin_us = context_.polling.ClientsPoll() ? kSpinTime.count() : 0;
  if (header().spin_us != spin_us) header().spin_us = spin_us;
}

void Channel::SetSpinning(bool spinning) {
  if (spinning == spinning_) return;
  if (spinning_) context_.polling.ReturnPermit();
  spinning_ = spinning && context_.polling.TakePermit();
}

}  // namespace gemvd
