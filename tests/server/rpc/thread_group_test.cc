#include "server/rpc/thread_group.h"

#include <array>
#include <chrono>
#include <ctime>
#include <latch>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace gemvd {
namespace {

using std::chrono::nanoseconds;

nanoseconds OwnCpuTime() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + nanoseconds(time.tv_nsec);
}

// The first look races with the starting of later threads, unless the group prevents that.
TEST(ThreadGroupTest, AnyThreadCanAddUpTheTimeOfAllFromItsFirstMoment) {
  constexpr uint32_t kThreads = 33;
  constexpr std::chrono::milliseconds kWork(1);
  std::array<nanoseconds, kThreads> at_first{};
  std::array<nanoseconds, kThreads> at_last{};
  std::latch worked(kThreads);
  std::latch looked(kThreads + 1);
  ThreadGroup group;
  group.Start(kThreads, [&](uint32_t thread) {
    at_first[thread] = group.CpuTime();
    while (OwnCpuTime() < kWork) continue;
    worked.arrive_and_wait();
    at_last[thread] = group.CpuTime();
    looked.arrive_and_wait();
  });
  looked.arrive_and_wait();
  group.Join();
  EXPECT_THAT(at_first, testing::Each(testing::Gt(nanoseconds(0))));
  EXPECT_THAT(at_last, testing::Each(testing::Ge(kThreads * kWork)));
}

}  // namespace
}  // namespace gemvd
