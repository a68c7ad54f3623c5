// How a server follows what others do to the store, with the clock in the test's hands.

#include "server/weights/store_poller.h"

#include <algorithm>
#include <cerrno>
#include <fstream>

#include <absl/time/clock.h>

#include "base/worker_pool.h"
#include "tests/server/weights/weights_fixture.h"

namespace gemvd {
namespace {

using enum absl::StatusCode;
namespace fs = std::filesystem;

// A third server, in parts, on which "w" is resident and holds Content(1).
class StorePollerTest : public WeightsFixture {
 protected:
  void SetUp() override {
    ASSERT_OK(a_.Create("w", 1));
    ASSERT_NE(loader_.Refresh("w").get(), "");
  }

  absl::Status PollAfter(absl::Duration pause) { return poller_.Poll(now_ += pause); }
  void Settle() {
    ASSERT_OK(PollAfter(absl::ZeroDuration()));
    ASSERT_OK(PollAfter(StorePoller::kStampResolution));
  }
  WeightHandle Resident() { return residents_.Find("w", ""); }

  FakeBackend backend_;
  FakeDisk disk_;
  const std::unique_ptr<Store> own_store_ = Store::Open(store_, disk_.disk()).value();
  ResidentSet residents_{backend_, 1000 * kBytes};
  Loader loader_{*own_store_, residents_, 1, nullptr};
  StorePoller poller_{*own_store_, residents_, loader_};
  absl::Time now_ = absl::Now();
};

TEST_F(StorePollerTest, ReplacementRetiresTheCopyAtOnceAndReloadsUnasked) {
  ASSERT_OK(a_.Replace("w", 2));
  backend_.load_gate.Block();
  EXPECT_OK(PollAfter(absl::Seconds(1)));
  EXPECT_EQ(Resident(), nullptr);
  backend_.load_gate.Release();
  ASSERT_TRUE(Eventually([&] { return Resident() != nullptr; }));
  EXPECT_THAT(Resident(), Holds(2));
}

TEST_F(StorePollerTest, SameContentInANewFileIsNotReloaded) {
  ASSERT_OK(a_.Replace("w", 1));
  Settle();
  EXPECT_THAT(Resident(), Holds(1));
  EXPECT_EQ(backend_.loads(), 1);
}

TEST_F(StorePollerTest, DeletionIsNoticedAmongManyResidents) {
  for (int i = 0; i < 70; ++i) {
    ASSERT_OK(a_.Create(std::to_string(i), i));
    loader_.Refresh(std::to_string(i)).wait();
  }
  ASSERT_OK(a_.weights->Delete("w"));
  ASSERT_OK(PollAfter(absl::Seconds(1)));
  EXPECT_EQ(Resident(), nullptr);
  EXPECT_EQ(residents_.stats().resident_weights, 70);
}

TEST_F(StorePollerTest, QuietStoreCostsOneLookAtTheDirectory) {
  Settle();
  disk_.TakeCalls();
  ASSERT_OK(PollAfter(absl::Seconds(2)));
  const std::vector<FakeDisk::Record> calls = disk_.TakeCalls();
  EXPECT_THAT(calls, testing::SizeIs(2));
  EXPECT_THAT(calls, testing::Each(testing::Field(&FakeDisk::Record::path, store_ + "/weights")));
}

// A change within that tick could leave the directory's stamp as it is.
TEST_F(StorePollerTest, FilesAreExaminedUntilATickOfTheDirectorysClockHasPassed) {
  const auto examines_file_after = [&](absl::Duration pause) {
    disk_.TakeCalls();
    EXPECT_OK(PollAfter(pause));
    return std::ranges::count(disk_.TakeCalls(), PathOf("w"), &FakeDisk::Record::path) > 0;
  };
  EXPECT_TRUE(examines_file_after(absl::ZeroDuration()));
  EXPECT_TRUE(examines_file_after(StorePoller::kStampResolution - absl::Nanoseconds(1)));
  EXPECT_TRUE(examines_file_after(absl::Nanoseconds(1)));
  EXPECT_FALSE(examines_file_after(absl::Nanoseconds(1)));
}

TEST_F(StorePollerTest, RestoreThatSetsTheDirectorysTimeBackIsNoticed) {
  Settle();
  const std::string directory = store_ + "/weights";
  const auto modified = fs::last_write_time(directory);
  const absl::Time changed = Disk().ChangeTime(directory).value();
  ASSERT_OK(a_.Replace("w", 2));
  // The real clock has to tick too.
  ASSERT_TRUE(Eventually([&] {
    fs::last_write_time(directory, modified);
    return Disk().ChangeTime(directory).value() != changed;
  }));
  ASSERT_OK(PollAfter(absl::Nanoseconds(1)));
  EXPECT_THAT(Resident(), testing::Not(Holds(1)));
}

TEST_F(StorePollerTest, CopyListedAfterItsFileWentIsNoticed) {
  ASSERT_OK(a_.Create("late", 2));
  int looks = 0;
  disk_.On(DiskCall::kStat, "late.weight", [&] {
    if (++looks == 2) {
      EXPECT_OK(a_.weights->Delete("late"));
      Settle();
    }
    return 0;
  });
  ASSERT_NE(loader_.Refresh("late").get(), "");
  ASSERT_THAT(residents_.Find("late", ""), Holds(2));
  ASSERT_OK(PollAfter(absl::Seconds(2)));
  EXPECT_EQ(residents_.Find("late", ""), nullptr);
}

TEST_F(StorePollerTest, FailedLookIsAnErrorNotADeletionAndIsTriedAgain) {
  fs::rename(store_, store_ + "-unmounted");
  EXPECT_THAT(PollAfter(absl::Seconds(5)), FailsWith(kUnavailable, "No such file"));
  fs::rename(store_ + "-unmounted", store_);
  disk_.Fail(DiskCall::kStat, ".weight", EIO);
  ASSERT_OK(a_.Replace("w", 2));
  for (int i = 0; i < 3; ++i) {
    EXPECT_THAT(PollAfter(absl::Seconds(5)), FailsWith(kUnavailable, "Input/output error"));
  }
  EXPECT_THAT(Resident(), Holds(1));
  disk_.Heal();
  EXPECT_OK(PollAfter(absl::Seconds(5)));
  EXPECT_THAT(Resident(), testing::Not(Holds(1)));
}

TEST_F(StorePollerTest, SweepsDebrisThatWasTooYoungAtFirst) {
  std::ofstream(store_ + "/tmp/dead.partial") << "half a weight";
  Settle();
  EXPECT_EQ(FilesIn("tmp"), 1);
  ASSERT_OK(PollAfter(2 * Store::kMinDebrisAge));
  EXPECT_EQ(FilesIn("tmp"), 0);
}

TEST(WorkerPoolTest, PostingNeverWaitsForASlowJob) {
  Gate slow_free;
  slow_free.Block();
  {
    WorkerPool reaper(1);
    const auto job = [&] { EXPECT_OK(slow_free.Pass()); };
    reaper.Post(job);
    slow_free.AwaitArrivals(1);
    reaper.Post(job);
    slow_free.Release();
  }
  EXPECT_EQ(slow_free.arrivals(), 2);
}

}  // namespace
}  // namespace gemvd
