#include "server/frontends/shm/polling.h"

#include <gtest/gtest.h>

namespace gemvd {
namespace {

TEST(PollingPolicyTest, ThreadsStopPollingFirstAndThenClients) {
  PollingPolicy policy(/*pairs=*/2, /*has_gpu=*/true);
  PollingPolicy on_cpu(/*pairs=*/2, /*has_gpu=*/false);
  for (int busy = 1; busy <= 10; ++busy) {
    policy.NoteBusy();
    on_cpu.NoteBusy();
    EXPECT_EQ(policy.ThreadsPoll(), busy <= 2) << busy;
    EXPECT_EQ(policy.ClientsPoll(), busy <= 8) << busy;
    EXPECT_EQ(on_cpu.ClientsPoll(), busy <= 2) << busy;
  }
  for (int i = 0; i < 8; ++i) policy.NoteIdle();
  EXPECT_TRUE(policy.ThreadsPoll());
}

TEST(PollingPolicyTest, IdleThreadsThatPollAreLimitedToo) {
  PollingPolicy policy(/*pairs=*/1, /*has_gpu=*/true);
  EXPECT_TRUE(policy.TakePermit());
  EXPECT_FALSE(policy.TakePermit());
  policy.ReturnPermit();
  EXPECT_TRUE(policy.TakePermit());
}

}  // namespace
}  // namespace gemvd
