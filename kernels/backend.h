// The seam between the server and a device: load a weight, run a batch.
//
// A Backend is thread-safe and must outlive its weights and lanes. A Lane serves one thread at a
// time. Callers validate input first: sizes match the weight's shape, and no scale is NaN.

#ifndef GEMVD_KERNELS_BACKEND_H_
#define GEMVD_KERNELS_BACKEND_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "kernels/nvfp4/shape.h"
#include "kernels/nvfp4/types.h"

namespace gemvd {

// A weight in a back end's own memory and layout. Immutable. Any thread may destroy it once no
// batch uses it; that waits for other work on the device only on a GPU without memory pools.
class ResidentWeight {
 public:
  ResidentWeight(const Shape& shape, std::span<const float> tensor_scales)
      : shape_(shape), tensor_scales_(tensor_scales.begin(), tensor_scales.end()) {}
  ResidentWeight(const ResidentWeight&) = delete;
  ResidentWeight& operator=(const ResidentWeight&) = delete;
  virtual ~ResidentWeight() = default;

  const Shape& shape() const { return shape_; }
  std::span<const float> tensor_scales() const { return tensor_scales_; }
  float tensor_scale(uint32_t matrix) const { return tensor_scales_[matrix]; }

  // The memory that it keeps alive, with all that it shares with its other versions.
  virtual uint64_t bytes() const = 0;

 private:
  Shape shape_;
  std::vector<float> tensor_scales_;
};

// Fills `codes` and `scales` with the next whole rows of a weight, as many as they hold. Rows run
// through all L matrices, and a load asks for each once, in order, a few MiB at a time.
using RowReader = std::function<absl::Status(MutableBytes codes, MutableBytes scales)>;

// Reads rows from a whole weight in memory, which must outlive the reader.
RowReader ReadRowsFrom(Bytes codes, Bytes scales);

// The bias of a row that is removed. Its codes and scales may be anything; its result is minus
// infinity, and it is never among the top rows.
inline constexpr float kRemovedRowBias = -std::numeric_limits<float>::infinity();

// Fills up the top rows where too few rows may be returned. Its result is minus infinity.
inline constexpr uint32_t kNoRow = std::numeric_limits<uint32_t>::max();

// Changes to a weight whose L is 1. It owns nothing.
struct RowUpdate {
  // The new M, which is no less than the old.
  uint32_t m = 0;
  // The rows to write: all different, in any order, below `m`, and every new one among them.
  std::span<const uint32_t> rows;
  Bytes codes;   // [rows][K / 2]
  Bytes scales;  // [rows][K / 16]
  // One for each of `rows`, or empty for zeros.
  std::span<const float> bias;
  // Rows below the old M, none of them in `rows`, whose bias becomes kRemovedRowBias.
  std::span<const uint32_t> remove;
};

// One matrix times one vector, plus the matrix's bias if it has one. It owns nothing.
struct Product {
  const ResidentWeight* weight = nullptr;
  uint32_t matrix = 0;
  VectorView vector;
  FloatType c_type = FloatType::kF16;
  // Receives M values, or one for each of `top_rows`. It needs no alignment.
  MutableBytes c;
  // If not empty, only this many results are wanted (at most M and kMaxTopK), and this receives
  // their rows: largest first, ranked as FP32 before rounding to `c_type`, lower rows first among
  // equals.
  std::span<uint32_t> top_rows;
  // With `top_rows`, the rows that may be returned: row i is bit i % 8 of byte i / 8, and rows past
  // its end are left out. At most ceil(M / 8) bytes. Products that share a mask should give the
  // same address.
  std::optional<Bytes> row_mask;
};

struct RoutedToken;  // In kernels/feed_forward.h.

// Orders the indices of `batch` so that products with the same matrix are adjacent, and returns
// those runs. `order` is the caller's so that its capacity can be reused; the runs point into it.
std::vector<std::span<const uint32_t>> GroupByMatrix(std::span<const Product> batch,
                                                     std::vector<uint32_t>& order);

struct BatchReport {
  // Trips to the device, of however many kernels: 1 unless the batch outgrew the lane's scratch.
  uint32_t launches = 0;
  uint64_t weight_bytes_read = 0;
  // The products, by index in the batch and in rising order, whose float vector holds a NaN or an
  // infinity. Their results are arbitrary; the other products' are not affected.
  std::vector<uint32_t> non_finite;
};

// What one batch in flight needs: staging buffers and a place in the device's queue. Batches on
// different lanes overlap.
class Lane {
 public:
  virtual ~Lane() = default;

  // Computes any batch, of any mix of weights and types, and returns when the results are written.
  // Products with the same matrix share its reads. A product's bits do not depend on the others.
  // An error means that the device has failed for good.
  virtual absl::StatusOr<BatchReport> Run(std::span<const Product> batch) = 0;

  // The same for tokens, of any mix of blocks. Slots that reach the same expert share its reads,
  // and the report's `non_finite` counts tokens. A token whose sums overflow F32 is not reported:
  // it gets values that are not finite.
  virtual absl::StatusOr<BatchReport> RunFeedForward(std::span<const RoutedToken> batch) = 0;
};

struct BackendInfo {
  // "cuda" or "cpu".
  std::string name;
  std::string device_name;
  // For a log or a fault report: the card, the driver and the kernels in use. May be empty.
  std::string details;
  uint64_t default_memory_budget_bytes = 0;
  // Vectors in a batch, and batches in flight, beyond which throughput stops rising.
  uint32_t default_max_batch = 1;
  uint32_t lanes = 1;
  // Weight bytes that a batch should read at most, so that it does not hold up the next for long.
  uint64_t max_batch_weight_bytes = 0;
  // NewResultMemory takes whole multiples of this.
  uint64_t result_granule_bytes = 1;
  // What an operator should know about this back end's start, such as a fall-back to slower code.
  std::vector<std::string> warnings;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual const BackendInfo& info() const = 0;

  // The memory that Load takes for this shape, padding included. A bias takes 4 bytes a row more.
  virtual uint64_t ResidentBytes(const Shape& shape) const = 0;

  // Repacks a weight into device memory, without delaying batches. There are L `tensor_scales`.
  // `bias` is empty, or [L][M] values that are finite or kRemovedRowBias.
  // Fails with the reader's own error, with RESOURCE_EXHAUSTED if memory is short, or with INTERNAL
  // if the device has failed for good.
  virtual absl::StatusOr<std::unique_ptr<ResidentWeight>> Load(const Shape& shape,
                                                               std::span<const float> tensor_scales,
                                                               const RowReader& read,
                                                               std::span<const float> bias) = 0;

  // The most memory that Update takes beyond what `weight` has.
  virtual uint64_t UpdateBytes(const ResidentWeight& weight, const RowUpdate& update) const = 0;

  // A new version of `weight`, which stays as it is and may be in use. The two share the memory of
  // the rows far from any change, so the cost follows the rows changed and not M. The result gives
  // the same bits as those rows would if loaded afresh. Fails as Load does.
  virtual absl::StatusOr<std::unique_ptr<ResidentWeight>> Update(const ResidentWeight& weight,
                                                                 const RowUpdate& update) = 0;

  // Lets the device read vectors and masks, and write results, in this memory. That spares copies.
  // `memory` is whole pages. That lasts until the returned handle is destroyed, which must not
  // happen while a batch uses the memory, and may wait for the device. Null if the back end gains
  // nothing by it. Vectors and masks should be aligned to 16 bytes, with NVFP4 scales anywhere in
  // such memory. Whatever is written there while a batch runs can spoil only the products that use
  // those bytes.
  virtual absl::StatusOr<std::shared_ptr<void>> PinHostMemory(MutableBytes /*memory*/) {
    return std::shared_ptr<void>();
  }

  // Memory for products' `c` that the device can write in place, which spares a lane its copy. Null
  // if there is none to spare; any other memory will do. It may outlive the back end.
  virtual std::shared_ptr<uint8_t[]> NewResultMemory(size_t /*bytes*/) { return nullptr; }

  // The lane is warm: its first batch is as fast as later ones.
  virtual absl::StatusOr<std::unique_ptr<Lane>> NewLane() = 0;
};

}  // namespace gemvd

#endif  // GEMVD_KERNELS_BACKEND_H_
