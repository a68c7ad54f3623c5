// Narrows the results of a job's vectors down to a few candidates each for their top rows. The host
// ranks those, which takes it less time than one more round of the selection kernel would.
//
// For many rows, the product keeps only the largest result of each group of 32 or 64. The k best
// rows lie in the k best groups, whatever the scores, so only those are computed again and ranked:
//
//   product -> group maxima -> select k groups -> rescore their rows -> select -> candidates
//
// For few rows, the product keeps every result, and only the last step follows.
//
// Not thread-safe. `gpu` must outlive it.

#ifndef GEMVD_KERNELS_CUDA_SELECTION_H_
#define GEMVD_KERNELS_CUDA_SELECTION_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <variant>
#include <vector>

#include <absl/status/status.h>

#include "kernels/cuda/arena.h"
#include "kernels/cuda/gpu.h"
#include "kernels/cuda/runtime.h"

namespace gemvd::cuda {

class Selection {
 public:
  // The last `vectors` of a job want up to `keep` top rows.
  struct Request {
    KernelChoice kernel;
    uint32_t vectors = 0;
    uint32_t keep = 0;
  };

  // Each has the same room for each of those vectors.
  struct Places {
    OutputType type = OutputType::kUnrounded;
    // For the product to write.
    MutableBytes results;
    // Among them will be the `keep` best.
    std::span<const Candidate> candidates;
  };

  explicit Selection(const Gpu& gpu) : gpu_(gpu) {}

  // Whether `keep` is not 0, and `rows` are so many that even the largest groups pay.
  static bool HasManyRows(uint32_t rows, uint32_t keep);
  // Whether the candidates come best first.
  static constexpr bool Sorts(uint32_t keep) { return keep <= kSelectThreads; }

  // The most that one vector takes from `results`.
  static size_t ResultCost(uint32_t keep);

  // The scratch that one vector should have, so that a matrix of `rows` need not be cut up.
  static size_t WantedScratch(uint32_t rows, uint32_t keep);

  // The most that Add takes from `scratch`, for this job or for some of its rows.
  size_t ScratchCost(const Job& job, const Request& request) const;

  Places Add(const Job& job, const Request& request, Arena& scratch, Arena& results);

  absl::Status Launch(cudaStream_t stream) const;

  void Clear() { steps_.clear(); }

 private:
  struct Step {
    std::variant<SelectArguments, RescoreArguments> arguments;
    const void* kernel;
    LaunchShape shape;
  };

  bool KeepsEveryResult(const Job& job, const Request& request) const;
  // Selects until each vector has at most `enough` candidates, which go to `last`.
  std::span<const Candidate> AddRounds(SelectArguments round, uint32_t vectors, uint32_t enough,
                                       Arena& scratch, Arena& last);

  const Gpu& gpu_;
  std::vector<Step> steps_;
};

}  // namespace gemvd::cuda

#endif  // GEMVD_KERNELS_CUDA_SELECTION_H_
