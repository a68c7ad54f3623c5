// One trip of products from the host to the GPU and back:
//
//   vectors -> pinned memory -> conversion -> products -> [selection] -> pinned memory -> results
//
// The GPU converts some vectors while the host still copies the rest. The kernels overlap where the
// GPU allows, and write their results straight to the host. Vectors and results in pinned memory
// need no copy on the host. Not thread-safe. `lane` must outlive it.

#ifndef GEMVD_KERNELS_CUDA_ROUND_TRIP_H_
#define GEMVD_KERNELS_CUDA_ROUND_TRIP_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <absl/status/statusor.h>

#include "kernels/backend.h"
#include "kernels/cuda/lane_resources.h"
#include "kernels/cuda/schedule.h"
#include "kernels/cuda/selection.h"
#include "kernels/cuda/work.h"
#include "kernels/top_rows.h"

namespace gemvd::cuda {

// One vector of a Work.
struct Column {
  const Product* product;
  // Where its candidates go, or null if all of its results are wanted.
  TopRows* top_rows;
  // Set if its vector turns out to hold a NaN or an infinity.
  bool non_finite = false;
};

class RoundTrip {
 public:
  explicit RoundTrip(LaneResources& lane)
      : lane_(lane), schedule_(lane.gpu(), lane.slice_sums()), selection_(lane.gpu()) {}

  // How many products like this leave an empty trip room for some rows.
  static size_t MaxVectors(const Product& product);

  // `columns` has the work's vectors, those without top rows first, and must outlive Run.
  bool HasRoom(const Work& work, std::span<const Column> columns) const;
  void Add(Work work, std::span<Column> columns);

  bool empty() const { return transfers_.empty(); }

  // Returns once every column has its results or candidates, and leaves the trip empty.
  absl::Status Run();

  // For CudaLane::LaunchAgain.
  absl::Status LaunchOnly(bool convert);

 private:
  // The host's side of a column.
  struct Transfer {
    Column* column;
    // Where to copy the vector, unless the kernel can read it where it is.
    uint8_t* staged = nullptr;
    const double* factor;
    uint32_t first_row;
    // The job's list of panels, or null.
    const uint32_t* list;
    // Results to copy into the product, unless the kernel can write them there.
    Bytes values;
    std::span<const Candidate> candidates;
  };

  // Leaves out the panels that no mask allows, and returns the list of the rest. Null if it leaves
  // out none.
  const uint32_t* SkipMaskedPanels(std::span<const Bytes> masks, Job& job);
  const uint8_t* AddMask(Bytes mask, const Job& job, const uint32_t* list);
  VectorView PlaceVector(Transfer& transfer);
  Output PlaceResults(uint32_t rows, Transfer& transfer);
  absl::Status LaunchConversions() const;
  absl::Status LaunchProducts(bool overlap) const;
  void Clear();
  void Deliver();

  LaneResources& lane_;
  Schedule schedule_;
  Selection selection_;
  // Masks and lists of panels.
  std::vector<Conversion> copies_;
  // One of each for each column that was added.
  std::vector<Conversion> conversions_;
  std::vector<Transfer> transfers_;
};

}  // namespace gemvd::cuda

#endif  // GEMVD_KERNELS_CUDA_ROUND_TRIP_H_
