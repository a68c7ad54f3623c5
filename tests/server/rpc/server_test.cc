// A whole server in this process, over real sockets, on a back end and a disk that tests can hold.

#include "server/server.h"

#include <pthread.h>

#include <array>
#include <atomic>
#include <chrono>
#include <functional>
#include <future>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include <gmock/gmock.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <gtest/gtest.h>

#include "gemv/v1/gemv.grpc.pb.h"
#include "standard/health.pb.h"
#include "tests/support/fake_backend.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temporary_directory.h"

namespace gemvd {
namespace {

namespace v1 = gemv::v1;
using absl::StatusCode;
using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;
using std::chrono::microseconds;
using std::chrono::milliseconds;

constexpr size_t kRows = 1000;

absl::Status ToStatus(const grpc::Status& status) {
  return {static_cast<StatusCode>(status.error_code()), status.error_message()};
}

// For what the server announces in no other way. The test's time limit ends a wait in vain.
void Await(const auto& condition) {
  while (!condition()) std::this_thread::sleep_for(milliseconds(1));
}

// The fake back end fills the results with `mark`.
v1::GemvRequest Request(const std::string& id, char mark = 1) {
  v1::GemvRequest request;
  request.set_weight_id(id);
  request.set_b(std::string(8, mark));
  request.set_sfb("0");
  return request;
}

// Counts the batches that run on a transport thread, and the result memory that it has lent.
class WatchedBackend : public FakeBackend {
 public:
  absl::StatusOr<std::unique_ptr<Lane>> NewLane() override {
    return std::make_unique<WatchedLane>(*FakeBackend::NewLane(), inline_batches);
  }

  std::shared_ptr<uint8_t[]> NewResultMemory(size_t bytes) override {
    if (!lends) return nullptr;
    ++loans;
    last_loan = new uint8_t[bytes];
    return {last_loan.load(), [this](const uint8_t* memory) {
              delete[] memory;
              --loans;
            }};
  }

  std::atomic<int> inline_batches = 0;
  std::atomic<bool> lends = false;
  std::atomic<int> loans = 0;
  std::atomic<uint8_t*> last_loan = nullptr;

 private:
  struct WatchedLane : Lane {
    WatchedLane(std::unique_ptr<Lane> lane, std::atomic<int>& count)
        : lane(std::move(lane)), count(count) {}

    absl::StatusOr<BatchCost> Run(std::span<const Product> batch, const Errand& errand) override {
      std::array<char, 16> name{};
      pthread_getname_np(pthread_self(), name.data(), name.size());
      count += std::string(name.data()) == "gemvd-transport";
      return lane->Run(batch, errand);
    }

    std::unique_ptr<Lane> lane;
    std::atomic<int>& count;
  };
};

class ServerTest : public testing::Test {
 protected:
  using Pending = std::future<absl::Status>;

  ServerTest() {
    options.transport = {.addresses = {"127.0.0.1:0"}, .threads = 2};
    options.weights.store_directory = directory.path();
    options.weights.disk = Disk([this](DiskCall call, const auto&) {
      if (call == DiskCall::kWrite) on_disk_write();
      return disk_gate.Pass().raw_code();
    });
    options.failure_delay = absl::Milliseconds(300);
  }

  ~ServerTest() override {
    for (Gate* gate : {&backend.run_gate, &backend.load_gate, &disk_gate}) gate->Release();
    if (server) server->Stop();
  }

  void Start() {
    server = *Server::Start(backend, security, options);
    run = std::async(std::launch::async, [this] { return server->Run(); });
    channel = grpc::CreateChannel(server->addresses().front(), grpc::InsecureChannelCredentials());
    stub = v1::GemvService::NewStub(channel);
  }

  void StartWithWeight() {
    Start();
    ASSERT_OK(Upload("w"));
  }

  // Leaves "cold" in the store, and not resident.
  void StartWithColdWeight() {
    Start();
    ASSERT_OK(Upload("cold"));
    server->Stop();
    ASSERT_OK(run.get());
    server.reset();
    backend.load_gate.Block();
    Start();
  }

  absl::Status Upload(const std::string& id) {
    std::array<v1::UploadWeightRequest, 3> parts;
    parts[0].mutable_header()->set_weight_id(id);
    parts[0].mutable_header()->mutable_shape()->set_m(kRows);
    parts[0].mutable_header()->mutable_shape()->set_k(16);
    parts[1].set_a(std::string(kRows * 8, 0));
    parts[2].set_sfa(std::string(kRows, '0'));
    grpc::ClientContext context;
    v1::UploadWeightResponse response;
    const auto writer = stub->UploadWeight(&context, &response);
    for (const auto& part : parts) writer->Write(part);
    writer->WritesDone();
    return ToStatus(writer->Finish());
  }

  absl::Status Gemv(const std::string& id, char mark = 1, grpc::ClientContext* context = nullptr) {
    grpc::ClientContext plain;
    v1::GemvResponse response;
    const grpc::Status status =
        stub->Gemv(context ? context : &plain, Request(id, mark), &response);
    if (status.ok()) {
      EXPECT_EQ(response.c(), std::string(kRows * 2, mark));
    }
    return ToStatus(status);
  }

  absl::Status GemvWithin(microseconds timeout, const std::string& id) {
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + timeout);
    return Gemv(id, 1, &context);
  }

  Pending BeginGemv(const std::string& id, char mark = 1, grpc::ClientContext* context = nullptr) {
    return std::async(std::launch::async, [=, this] { return Gemv(id, mark, context); });
  }

  // Holds a call on the device.
  Pending OccupyDevice() {
    const int arrivals = backend.run_gate.arrivals();
    backend.run_gate.Block();
    Pending call = BeginGemv("w");
    backend.run_gate.AwaitArrivals(arrivals + 1);
    return call;
  }

  void Release(Pending& occupant) {
    backend.run_gate.Release();
    EXPECT_OK(occupant.get());
  }

  void AwaitDepth(uint64_t depth) {
    Await([&] { return server->ReadGauges().queue_depth == depth; });
  }

  void AwaitNoCharge() {
    Await([&] { return server->ReadGauges().queue_bytes == 0; });
  }

  bool IsServing(const std::string& service = "") {
    HealthCheckRequest request;
    request.set_service(service);
    HealthCheckResponse response;
    grpc::ClientContext context;
    grpc::CompletionQueue queue;
    grpc::Status status;
    grpc::TemplatedGenericStub<HealthCheckRequest, HealthCheckResponse> health(channel);
    const auto call =
        health.PrepareUnaryCall(&context, "/grpc.health.v1.Health/Check", request, &queue);
    call->StartCall();
    call->Finish(&response, &status, &status);
    void* tag = nullptr;
    bool ok = false;
    EXPECT_TRUE(queue.Next(&tag, &ok));
    EXPECT_OK(ToStatus(status));
    return response.status() == HealthCheckResponse::SERVING;
  }

  struct Stream {
    explicit Stream(v1::GemvService::Stub& stub) : call(stub.StreamGemv(&context)) {}

    void Send(uint64_t id, const std::string& weight_id) {
      v1::StreamGemvRequest message;
      message.set_id(id);
      *message.mutable_request() = Request(weight_id, static_cast<char>(id));
      EXPECT_TRUE(call->Write(message));
    }

    void ExpectReply(uint64_t id) {
      v1::StreamGemvResponse reply;
      ASSERT_TRUE(call->Read(&reply));
      EXPECT_EQ(reply.id(), id);
      EXPECT_EQ(reply.response().c(), std::string(kRows * 2, static_cast<char>(id)));
    }

    absl::Status AwaitEnd() {
      v1::StreamGemvResponse reply;
      EXPECT_FALSE(call->Read(&reply));
      return ToStatus(call->Finish());
    }

    grpc::ClientContext context;
    std::unique_ptr<grpc::ClientReaderWriter<v1::StreamGemvRequest, v1::StreamGemvResponse>> call;
  };

  TemporaryDirectory directory;
  WatchedBackend backend;
  Gate disk_gate;
  std::function<void()> on_disk_write = [] {};
  Security security;
  Server::Options options;
  std::unique_ptr<Server> server;
  Pending run;
  std::shared_ptr<grpc::Channel> channel;
  std::unique_ptr<v1::GemvService::Stub> stub;
};

TEST_F(ServerTest, LoneCallsRunOnTheThreadThatReadThem) {
  options.dispatcher.max_inline_duration = std::chrono::hours(1);
  StartWithWeight();
  for (int i = 0; i < 10; ++i) {
    ASSERT_OK(Gemv("w"));
    AwaitNoCharge();
  }
  // The first shows the dispatcher how fast the device is.
  EXPECT_EQ(backend.inline_batches, 9);
}

TEST_F(ServerTest, RepliesLieInTheBackEndsMemoryUntilTheyAreSent) {
  backend.lends = true;
  StartWithWeight();
  Pending call = OccupyDevice();
  EXPECT_EQ(backend.loans, 1);
  EXPECT_EQ(backend.batches()[0].products[0].c.data() - backend.last_loan, 128);
  Stream stream(*stub);
  stream.Send(2, "w");
  AwaitDepth(1);
  EXPECT_EQ(backend.loans, 2);
  Release(call);
  stream.ExpectReply(2);
  Await([&] { return backend.loans == 0; });
}

TEST_F(ServerTest, CancelledStreamKeepsItsReplysMemoryWhileTheDeviceMayWriteIt) {
  backend.lends = true;
  StartWithWeight();
  backend.run_gate.Block();
  Stream stream(*stub);
  stream.Send(1, "w");
  backend.run_gate.AwaitArrivals(1);
  stream.Send(2, "w");
  AwaitDepth(1);
  stream.context.TryCancel();
  Await([&] { return backend.loans < 2; });
  EXPECT_EQ(backend.loans, 1);
  backend.run_gate.Release();
  Await([&] { return backend.loans == 0; });
}

TEST_F(ServerTest, UploadPausesAfterTheDeviceHasBeenBusy) {
  options.busy_upload_bytes_per_second = 1;
  StartWithWeight();
  Pending call = OccupyDevice();
  const auto start = std::chrono::steady_clock::now();
  // The batch ends as the first chunk is written; the write before it reserves the file's room.
  int writes = 0;
  on_disk_write = [&] {
    if (++writes == 2) Release(call);
  };
  EXPECT_OK(Upload("other"));
  EXPECT_GE(std::chrono::steady_clock::now() - start, milliseconds(1000));
}

TEST_F(ServerTest, CallsThatArriveWhileTheDeviceIsBusyShareOneLaunch) {
  StartWithWeight();
  Pending first = OccupyDevice();
  std::vector<Pending> calls;
  for (const char mark : {2, 3, 4, 5}) calls.push_back(BeginGemv("w", mark));
  AwaitDepth(4);
  Release(first);
  for (Pending& call : calls) EXPECT_OK(call.get());
  ASSERT_EQ(backend.batches().size(), 2);
  EXPECT_EQ(backend.batches()[1].products.size(), 4);
}

TEST_F(ServerTest, ExpiredCallLeavesTheQueueWhileTheDeviceIsBlockedAndNeverLaunches) {
  StartWithWeight();
  Pending first = OccupyDevice();
  const uint64_t charge = server->ReadGauges().queue_bytes;
  EXPECT_THAT(GemvWithin(milliseconds(100), "w"), FailsWith(StatusCode::kDeadlineExceeded, ""));
  Await([&] { return server->ReadGauges().queue_bytes == charge; });
  Release(first);
  EXPECT_EQ(backend.batches().size(), 1);
}

TEST_F(ServerTest, CancelledCallAndStreamLeaveTheQueueAndNeverLaunch) {
  StartWithWeight();
  Pending first = OccupyDevice();
  grpc::ClientContext context;
  Pending call = BeginGemv("w", 2, &context);
  Stream stream(*stub);
  stream.Send(3, "w");
  stream.Send(4, "w");
  AwaitDepth(3);

  context.TryCancel();
  stream.context.TryCancel();
  EXPECT_THAT(call.get(), FailsWith(StatusCode::kCancelled, ""));
  AwaitDepth(0);
  Release(first);
  AwaitNoCharge();
  EXPECT_EQ(backend.batches().size(), 1);
}

TEST_F(ServerTest, CallThatExpiresWhileItsWeightLoadsGivesBackItsCharge) {
  StartWithColdWeight();
  EXPECT_THAT(GemvWithin(milliseconds(100), "cold"), FailsWith(StatusCode::kDeadlineExceeded, ""));
  AwaitNoCharge();
  backend.load_gate.Release();
  EXPECT_OK(Gemv("cold"));
  EXPECT_EQ(backend.batches().size(), 1);
}

TEST_F(ServerTest, FullQueueRefusesAtOnceAndRecovers) {
  options.max_queue_bytes = 8000;  // Room for two calls.
  StartWithWeight();
  Pending first = OccupyDevice();
  Pending second = BeginGemv("w");
  AwaitDepth(1);
  EXPECT_THAT(Gemv("w"), FailsWith(StatusCode::kUnavailable, "queue"));
  Release(first);
  EXPECT_OK(second.get());
  AwaitNoCharge();
  EXPECT_OK(Gemv("w"));
}

TEST_F(ServerTest, StreamAnswersAroundARequestWhoseWeightIsLoading) {
  StartWithColdWeight();
  backend.load_gate.Release();
  ASSERT_OK(Upload("w"));
  backend.load_gate.Block();

  Stream stream(*stub);
  stream.Send(1, "cold");
  stream.Send(2, "w");
  stream.call->WritesDone();
  stream.ExpectReply(2);
  backend.load_gate.Release();
  stream.ExpectReply(1);
  EXPECT_OK(stream.AwaitEnd());
}

TEST_F(ServerTest, StuckDiskHoldsUpNoGemv) {
  options.weights.poll_interval = absl::Hours(1);
  StartWithWeight();
  disk_gate.Block();
  const int arrivals = disk_gate.arrivals();
  // Of each kind, as many as there are transport threads.
  std::vector<Pending> stuck;
  for (const std::string id : {"a", "b"}) {
    stuck.push_back(std::async(std::launch::async, [=, this] { return Upload(id); }));
    stuck.push_back(std::async(std::launch::async, [this] {
      grpc::ClientContext context;
      v1::GetWeightRequest request;
      request.set_weight_id("w");
      v1::GetWeightResponse response;
      return ToStatus(stub->GetWeight(&context, request, &response));
    }));
  }
  disk_gate.AwaitArrivals(arrivals + 4);
  EXPECT_OK(Gemv("w"));
  disk_gate.Release();
  for (Pending& call : stuck) EXPECT_OK(call.get());
}

TEST_F(ServerTest, IsAliveButUnreadyUntilThePreloadEnds) {
  options.preload = {"co"};
  StartWithColdWeight();
  backend.load_gate.AwaitArrivals(2);
  EXPECT_FALSE(IsServing());
  EXPECT_TRUE(IsServing("liveness"));
  backend.load_gate.Release();
  Await([&] { return IsServing(); });
  EXPECT_EQ(server->ReadGauges().resident_weights, 1);
}

TEST_F(ServerTest, RunEndsWhileThePreloadIsStuckOnTheStore) {
  options.preload = {""};
  options.weights.poll_interval = absl::Hours(1);
  server = *Server::Start(backend, security, options);
  disk_gate.Block();
  const int arrivals = disk_gate.arrivals();
  run = std::async(std::launch::async, [this] { return server->Run(); });
  disk_gate.AwaitArrivals(arrivals + 1);
  server->Stop();
  EXPECT_EQ(run.wait_for(std::chrono::minutes(1)), std::future_status::ready);
}

TEST_F(ServerTest, DrainFinishesAcceptedWorkRefusesNewAndEndsStreams) {
  options.goaway_delay = absl::InfiniteDuration();
  StartWithWeight();
  Pending first = OccupyDevice();
  Pending queued = BeginGemv("w");
  Stream stream(*stub);
  stream.Send(7, "w");
  AwaitDepth(2);

  server->Stop();
  Await([&] { return absl::IsUnavailable(Gemv("absent")); });
  EXPECT_FALSE(IsServing());
  EXPECT_TRUE(IsServing("liveness"));
  Release(first);
  EXPECT_OK(queued.get());
  stream.ExpectReply(7);
  EXPECT_THAT(stream.AwaitEnd(), FailsWith(StatusCode::kUnavailable, "shutting down"));
  EXPECT_OK(run.get());
}

TEST_F(ServerTest, DeviceErrorIsLatchedAndFailsCallsHealthAndTheRun) {
  StartWithWeight();
  backend.run_gate.FailWith(absl::InternalError("illegal address"));
  EXPECT_THAT(Gemv("w"), FailsWith(StatusCode::kUnavailable, "illegal address"));
  backend.run_gate.FailWith(absl::OkStatus());
  EXPECT_THAT(Gemv("w"), FailsWith(StatusCode::kUnavailable, ""));
  EXPECT_THAT(run.get().ToString(), testing::HasSubstr("illegal address"));
  EXPECT_FALSE(IsServing());
  EXPECT_FALSE(IsServing("liveness"));
}

TEST_F(ServerTest, HungLaunchFailsTheRunWithoutWaitingForTheDevice) {
  options.dispatcher.watchdog_timeout = milliseconds(200);
  StartWithWeight();
  Pending hung = OccupyDevice();
  EXPECT_THAT(Gemv("w"), FailsWith(StatusCode::kUnavailable, ""));
  EXPECT_FALSE(run.get().ok());
  EXPECT_FALSE(IsServing("liveness"));
  // A device that comes back after that is not believed.
  backend.run_gate.Release();
  EXPECT_THAT(hung.get(), FailsWith(StatusCode::kUnavailable, ""));
}

TEST_F(ServerTest, LoadThatRunsOutOfMemoryFailsOnlyItsCalls) {
  StartWithColdWeight();
  backend.load_gate.FailWith(absl::ResourceExhaustedError("out of memory"));
  backend.load_gate.Release();
  EXPECT_THAT(Gemv("cold").ToString(), testing::HasSubstr("out of memory"));
  backend.load_gate.FailWith(absl::OkStatus());
  EXPECT_OK(Gemv("cold"));
  EXPECT_TRUE(IsServing("liveness"));
}

}  // namespace
}  // namespace gemvd
