#include "server/rpc/transport.h"

#include <future>
#include <memory>
#include <thread>

#include <grpcpp/create_channel.h>
#include <gtest/gtest.h>

#include "gemv/v1/gemv.grpc.pb.h"
#include "tests/support/status_matchers.h"

namespace gemvd {
namespace {

// Is woken from another thread in the midst of OnRead, and finishes only in OnWake.
class WokenWhileReading final : public Call {
 public:
  explicit WokenWhileReading(bool waits_for_it) : waits_for_it_(waits_for_it) {}

 private:
  // The caller sends only once it has the headers, so its message starts a run of events.
  void OnStart() override { WriteHeaders(); }
  void OnWritten(bool /*ok*/) override { Read(); }

  void OnRead(bool /*ok*/) override {
    std::thread([this] { Wake(); }).join();
    if (!waits_for_it_) return;
    PassOnWakeUps();
    was_woken_.wait();
  }

  void OnWake() override {
    woken_.set_value();
    Finish(absl::AbortedError("woken"));
  }

  const bool waits_for_it_;
  std::promise<void> woken_;
  const std::future<void> was_woken_ = woken_.get_future();
};

void ExpectWoken(bool waits_for_it) {
  ASSERT_OK_AND_ASSIGN(const auto transport,
                       Transport::Start({.addresses = {"127.0.0.1:0"}, .threads = 2}, [=](auto) {
                         return std::make_shared<WokenWhileReading>(waits_for_it);
                       }));
  const auto stub = gemv::v1::GemvService::NewStub(
      grpc::CreateChannel(transport->addresses().front(), grpc::InsecureChannelCredentials()));
  grpc::ClientContext context;
  const auto stream = stub->StreamGemv(&context);
  stream->WaitForInitialMetadata();
  stream->Write({});
  EXPECT_EQ(stream->Finish().error_message(), "woken");
}

TEST(TransportTest, WakeUpDuringAnEventOfItsCallIsNotLost) { ExpectWoken(/*waits_for_it=*/false); }

TEST(TransportTest, WakeUpThatIsPassedOnComesWhileTheFirstThreadIsBusy) {
  ExpectWoken(/*waits_for_it=*/true);
}

}  // namespace
}  // namespace gemvd
