#include "server/rpc/attendance.h"

#include <atomic>
#include <thread>

#include <gtest/gtest.h>

namespace gemvd {
namespace {

TEST(AttendanceTest, WakeUpIsLeftOnlyWithTheOneAttendant) {
  Attendance attendance;
  EXPECT_FALSE(attendance.LeaveWakeUp());
  EXPECT_TRUE(attendance.Begin());
  EXPECT_FALSE(attendance.Begin());
  EXPECT_FALSE(attendance.End());

  EXPECT_TRUE(attendance.Begin());
  EXPECT_TRUE(attendance.LeaveWakeUp());
  EXPECT_FALSE(attendance.Begin());
  EXPECT_TRUE(attendance.End());
  EXPECT_FALSE(attendance.LeaveWakeUp());
}

TEST(AttendanceTest, EveryWakeUpThatIsLeftIsDeliveredOnce) {
  constexpr int kWakeUps = 1000;
  Attendance attendance;
  std::atomic<int> delivered = 0;
  const auto attend = [&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const bool attending = attendance.Begin();
      std::this_thread::yield();
      if (attending && attendance.End()) ++delivered;
    }
  };
  {
    const std::jthread first(attend);
    const std::jthread second(attend);
    for (int i = 0; i < kWakeUps; ++i) {
      while (!attendance.LeaveWakeUp()) std::this_thread::yield();
    }
  }
  EXPECT_EQ(delivered, kWakeUps);
}

}  // namespace
}  // namespace gemvd
