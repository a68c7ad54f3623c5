#include "kernels/cuda/self_check.h"

#include <array>
#include <cstdint>
#include <type_traits>
#include <vector>

#include <absl/strings/str_format.h>

#include "base/status_macros.h"
#include "kernels/cuda/grouped_plan.h"
#include "kernels/cuda/selection.h"
#include "kernels/cuda/work.h"
#include "kernels/feed_forward_reference.h"
#include "kernels/nvfp4/random.h"
#include "kernels/nvfp4/reference.h"

namespace gemvd::cuda {
namespace {

constexpr FloatType kResultType = FloatType::kF32;

// A weight, and a few vectors of different types with their checked results. Their number is odd,
// so that a batch that cycles through them has each in many different columns.
class Case {
 public:
  Case(const HostWeight& host, const CudaWeight& weight)
      : host_(host),
        weight_(weight),
        vectors_{RandomNvfp4Vector(host.shape.k, 0, ScaleRange::kEvery),
                 RandomFloatVector(host.shape.k, 1, FloatType::kF16),
                 RandomFloatVector(host.shape.k, 2, FloatType::kF32)} {}

  absl::Status CheckKernels(const DeviceLimits& device, CudaLane& lane) const {
    Results expected(kVectors);
    RETURN_IF_ERROR(lane.Run(BatchFor(expected)).status());
    for (uint32_t i = 0; i < kVectors; ++i) {
      RETURN_IF_ERROR(
          Reference(host_.matrix(0), vectors_[i].view()).Check(kResultType, expected[i]));
    }
    for (uint32_t index = 0; index < kKernelCount; ++index) {
      for (const bool split : {false, true}) {
        RETURN_IF_ERROR(CheckKernel({index, split}, expected, device, lane));
      }
    }
    return absl::OkStatus();
  }

  absl::Status CheckTopRows(const DeviceLimits& device, CudaLane& lane) const {
    std::vector<Ranking> expected(kVectors);
    RETURN_IF_ERROR(lane.Run(BatchFor(expected)).status());
    for (uint32_t i = 0; i < kVectors; ++i) {
      RETURN_IF_ERROR(Reference(host_.matrix(0), vectors_[i].view())
                          .CheckTopRows(kResultType, expected[i].c, expected[i].rows));
    }
    for (uint32_t index = 0; index < kKernelCount; ++index) {
      if (!kKernelShapes[index].is_scan()) continue;
      RETURN_IF_ERROR(CheckKernel({index}, expected, device, lane));
    }
    return absl::OkStatus();
  }

 private:
  static constexpr uint32_t kVectors = 3;
  static constexpr uint32_t kTopRows = 5;
  using Results = std::vector<std::vector<uint8_t>>;

  struct Ranking {
    std::array<uint8_t, kTopRows * SizeOf(kResultType)> c{};
    std::array<uint32_t, kTopRows> rows{};

    friend bool operator==(const Ranking&, const Ranking&) = default;
  };

  Product ProductFor(uint32_t index, MutableBytes c) const {
    return {.weight = &weight_,
            .vector = vectors_[index % kVectors].view(),
            .c_type = kResultType,
            .c = c};
  }

  std::vector<Product> BatchFor(Results& results) const {
    std::vector<Product> batch;
    for (std::vector<uint8_t>& c : results) {
      c.resize(host_.shape.m * SizeOf(kResultType));
      batch.push_back(ProductFor(batch.size(), c));
    }
    return batch;
  }

  std::vector<Product> BatchFor(std::vector<Ranking>& rankings) const {
    std::vector<Product> batch;
    for (Ranking& ranking : rankings) {
      batch.push_back(ProductFor(batch.size(), ranking.c));
      batch.back().top_rows = ranking.rows;
    }
    return batch;
  }

  template <typename Result>
  absl::Status CheckKernel(const KernelChoice& kernel, const std::vector<Result>& expected,
                           const DeviceLimits& device, CudaLane& lane) const {
    // A kernel with passes gets a full pass and a part of one.
    const uint32_t count = kernel.shape().vectors + (kernel.shape().is_narrow() ? -1 : 5);
    const Work work{.weight = &weight_,
                    .rows = host_.shape.m,
                    .vector_count = count,
                    .only_maxima = std::is_same_v<Result, Ranking> &&
                                   Selection::HasManyRows(host_.shape.m, kTopRows)};
    if (!CanRun(kernel, work.ToJob(), device)) return absl::OkStatus();
    std::vector<Result> results(count);
    RETURN_IF_ERROR(lane.RunWith(kernel, BatchFor(results)).status());
    for (uint32_t i = 0; i < count; ++i) {
      if (results[i] == expected[i % kVectors]) continue;
      return absl::InternalError(absl::StrFormat(
          "vector %d of a batch of %d changes with the kernel %s", i, count, KernelName(kernel)));
    }
    return absl::OkStatus();
  }

  const HostWeight& host_;
  const CudaWeight& weight_;
  std::array<HostVector, kVectors> vectors_;
};

absl::StatusOr<std::unique_ptr<ResidentWeight>> LoadWeight(Backend& backend,
                                                           const HostWeight& host) {
  return backend.Load(host.shape, host.tensor_scales, ReadRowsFrom(host.codes, host.block_scales),
                      host.bias);
}

// The batch gets the grouped kernel, with up to eight vectors for each expert. A token alone has
// too few tiles for it.
absl::Status CheckFeedForward(Backend& backend, const DeviceLimits& device, Lane& lane) {
  constexpr uint32_t kOutputs = 48;
  const Shape shape = SmallGroupedStack(device);
  const uint32_t experts = shape.l;
  const HostWeight host_gate = RandomWeight(shape, /*seed=*/0);
  HostWeight host_up = RandomWeight(shape, /*seed=*/1);
  for (uint32_t row = 0; row < shape.rows(); ++row) host_up.bias.push_back(row % 7);
  const HostWeight host_down = RandomWeight({kOutputs, shape.m, experts}, /*seed=*/2);
  ASSIGN_OR_RETURN(const auto gate, LoadWeight(backend, host_gate));
  ASSIGN_OR_RETURN(const auto up, LoadWeight(backend, host_up));
  ASSIGN_OR_RETURN(const auto down, LoadWeight(backend, host_down));
  const FeedForwardBlock block{
      .gate = gate.get(), .up = up.get(), .down = down.get(), .nonlinearity = {Gating::kSeparate}};

  const uint32_t count = 4 * experts - 3;
  std::vector<HostVector> xs(count);
  std::vector<std::array<ExpertSlot, 2>> slots(count);
  std::vector<std::array<uint8_t, kOutputs * SizeOf(kResultType)>> ys(count);
  std::vector<RoutedToken> tokens(count);
  for (uint32_t i = 0; i < count; ++i) {
    xs[i] = RandomFloatVector(shape.k, /*seed=*/i, FloatType::kF16);
    slots[i] = {{{&block, (2 * i + 1) % experts, 0.75F}, {&block, 2 * i % experts, -2}}};
    tokens[i] = {.x = xs[i].view(), .slots = slots[i], .y_type = kResultType, .y = ys[i]};
  }
  RETURN_IF_ERROR(lane.RunFeedForward(tokens).status());
  const auto batched = ys;
  for (uint32_t i = 0; i < count; i += 13) {
    RETURN_IF_ERROR(lane.RunFeedForward({&tokens[i], 1}).status());
    if (ys[i] != batched[i])
      return absl::InternalError(absl::StrFormat("token %d changes with the grouped kernel", i));
  }
  return CheckOutput(tokens[0], [&](const ResidentWeight& weight) -> const HostWeight& {
    if (&weight == gate.get()) return host_gate;
    return &weight == up.get() ? host_up : host_down;
  });
}

}  // namespace

absl::Status SelfCheck(Backend& backend, const DeviceLimits& device, CudaLane& lane) {
  // Ragged in both directions. The first has so few chains that every narrow kernel can take it.
  // The second has slices, and chains that outlast the rings. The third has enough rows that
  // its top rows come from groups.
  for (const Shape shape :
       {Shape{.m = 77, .k = 464}, Shape{.m = 35, .k = 8592}, Shape{.m = 16411, .k = 144}}) {
    const HostWeight host = RandomWeight(shape, /*seed=*/shape.k, ScaleRange::kEvery);
    ASSIGN_OR_RETURN(const auto weight, LoadWeight(backend, host));
    const Case checks(host, static_cast<const CudaWeight&>(*weight));
    if (shape.m <= kPanelRows) RETURN_IF_ERROR(checks.CheckKernels(device, lane));
    RETURN_IF_ERROR(checks.CheckTopRows(device, lane));
  }
  return CheckFeedForward(backend, device, lane);
}

}  // namespace gemvd::cuda
