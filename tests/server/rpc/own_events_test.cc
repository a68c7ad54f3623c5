#include "server/rpc/own_events.h"

#include <array>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace gemvd {
namespace {

using testing::ElementsAre;
using Turn = OwnEvents::Turn;

struct Tag final : grpc::internal::CompletionQueueTag {
  bool FinalizeResult(void** /*tag*/, bool* /*ok*/) override { return true; }
};

class OwnEventsTest : public testing::Test {
 protected:
  ~OwnEventsTest() override {
    grpc_call_unref(call_);
    grpc_channel_destroy(channel_);
  }

  // An empty batch is an operation that always completes at once.
  void Complete(Tag& tag) {
    ASSERT_EQ(grpc_call_start_batch(call_, nullptr, 0, &tag, nullptr), GRPC_CALL_OK);
  }

  // Null if the shared queue is empty.
  void* TakeShared() {
    void* tag = nullptr;
    bool ok = false;
    const auto next = queue_.AsyncNext(&tag, &ok, gpr_inf_past(GPR_CLOCK_MONOTONIC));
    return next == grpc::CompletionQueue::GOT_EVENT ? tag : nullptr;
  }

  grpc::CompletionQueue queue_;
  grpc_channel* const channel_ =
      grpc_lame_client_channel_create("nowhere", GRPC_STATUS_UNAVAILABLE, "");
  grpc_call* const call_ = grpc_channel_create_call(channel_, nullptr, 0, queue_.cq(),
                                                    grpc_slice_from_static_string("/m"), nullptr,
                                                    gpr_inf_future(GPR_CLOCK_MONOTONIC), nullptr);
  OwnEvents events_{queue_};
};

TEST_F(OwnEventsTest, EveryCompletionStaysOnTheThreadAndTakesItsTurn) {
  std::array<Tag, 5> tags;
  std::vector<ptrdiff_t> order;
  events_.HandleFrom({tags.data(), true}, [&](OwnEvents::Completion completion) {
    EXPECT_TRUE(completion.ok);
    order.push_back(static_cast<Tag*>(completion.tag) - tags.data());
    if (order.size() > 1) return;
    Complete(tags[1]);
    events_.Collect(Turn::kLast);
    Complete(tags[2]);
    events_.Collect(Turn::kNext);
    events_.Add({&tags[3], true}, Turn::kNext);
    Complete(tags[4]);
  });
  EXPECT_THAT(order, ElementsAre(0, 3, 2, 1, 4));
  EXPECT_EQ(TakeShared(), nullptr);
}

TEST_F(OwnEventsTest, EndlessChainReturnsToTheSharedQueueEachTime) {
  Tag tag;
  for (int round = 0; round < 2; ++round) {
    int handled = 0;
    events_.HandleFrom({&tag, true}, [&](OwnEvents::Completion) {
      ++handled;
      Complete(tag);
      events_.Collect(Turn::kNext);
    });
    EXPECT_EQ(handled, OwnEvents::kMostInARow);
    EXPECT_EQ(TakeShared(), &tag);
  }
}

}  // namespace
}  // namespace gemvd
