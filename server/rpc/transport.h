// A gRPC server of raw messages: its tuning, its polling threads, and the calls that they drive.
// It knows no service. This header hides gRPC's own, which take seconds to compile.
//
// All threads share one completion queue, so the thread that reads a request from its socket also
// handles it, and a busy thread holds up no other call. An operation that completes at once comes
// back to the thread that started it, without waking another. No synchronous or callback service
// may share the process: their threads would poll the same sockets, and add a hop to most calls.

#ifndef GEMVD_SERVER_RPC_TRANSPORT_H_
#define GEMVD_SERVER_RPC_TRANSPORT_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "kernels/nvfp4/shape.h"
#include "server/rpc/buffer.h"

namespace grpc {
class ServerCredentials;
}  // namespace grpc

namespace gemvd {

// One RPC, of any kind: a unary call is a stream of one message each way.
//
// Any thread may start an operation, from OnStart on. A Read may overlap anything; a Write or
// Finish must wait for the last Write's OnWritten. Every call must Finish once, unless it is
// cancelled. The On methods run on transport threads, concurrently, and must not block. The
// transport keeps the call alive until it has ended and no operation is open.
class Call : public std::enable_shared_from_this<Call> {
 public:
  Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  virtual ~Call();

  // Asks for OnWake. Requests made before it begins are merged.
  void Wake();

 protected:
  virtual void OnStart() = 0;
  // Not `ok` means that there are no more messages.
  virtual void OnRead(bool /*ok*/) {}
  // Not `ok` means that the caller is gone.
  virtual void OnWritten(bool /*ok*/) {}
  // What Finish sent has left, or never will.
  virtual void OnFinished() {}
  virtual void OnWake() {}
  // The caller left, its deadline passed or the transport stopped. Comes after OnStart returns.
  virtual void OnCancel() {}

  // For an On method that is about to keep its thread for a while, so that no OnWake waits for it.
  static void PassOnWakeUps();

  void Read();
  // These two are valid from a successful OnRead to the next Read.
  size_t message_size() const;
  Buffer TakeMessage();

  // `more` promises that another Write or Finish follows at once, so that one system call can send
  // them together.
  void Write(Buffer message, bool more = false);
  // Sends the headers alone, before any message. It ends in OnWritten.
  void WriteHeaders();
  void Finish(const absl::Status& status);
  // Sends a last message and OK.
  void Finish(Buffer message);

  // The value of a request header, or nothing.
  std::string_view Header(std::string_view name) const;
  absl::Time deadline() const;

 private:
  friend class Poller;
  struct Wire;

  void WakeThroughQueue();

  std::unique_ptr<Wire> wire_;
};

class Poller;

class Transport {
 public:
  struct Options {
    // Each is HOST:PORT or unix:PATH. Port 0 picks a free one.
    std::vector<std::string> addresses;
    // Called once for each address. Null means plaintext.
    std::function<std::shared_ptr<grpc::ServerCredentials>()> new_credentials;
    // The most that work at once. 0 means half of the cores, from 2 to 5.
    uint32_t threads = 0;
    uint32_t max_message_bytes = kMaxMessageBytes;
    // For messages still arriving. Near it, flow control slows callers; past it, calls are dropped.
    uint64_t memory_bytes = 512 << 20;
    absl::Duration max_connection_age = absl::InfiniteDuration();
  };

  // Makes the Call for a method, such as "/gemv.v1.GemvService/Gemv". Runs on transport threads.
  using Router = std::function<std::shared_ptr<Call>(std::string_view method)>;

  // Fails, naming the address and the cause, if one is malformed or in use.
  static absl::StatusOr<std::unique_ptr<Transport>> Start(const Options& options, Router router);

  // Drops every connection, which callers see as UNAVAILABLE, and waits until no Call is left.
  ~Transport();

  // Closes the ports and sends GOAWAY, so that callers take their new calls elsewhere. Open calls
  // go on, but gRPC answers CANCELLED to those that cross the GOAWAY. Call it at most once.
  void SendCallersAway();

  // With the ports that were bound.
  const std::vector<std::string>& addresses() const { return addresses_; }

 private:
  Transport() = default;

  std::vector<std::string> addresses_;
  std::unique_ptr<Poller> poller_;
};

}  // namespace gemvd

#endif  // GEMVD_SERVER_RPC_TRANSPORT_H_
