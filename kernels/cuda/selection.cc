#include "kernels/cuda/selection.h"

#include <algorithm>

#include "kernels/nvfp4/shape.h"

namespace gemvd::cuda {
namespace {

static_assert(2 * kMaxTopK <= kSelectSpan, "or the rounds would hardly shrink");

using Input = SelectArguments::Input;

constexpr uint32_t kRescoreWarpBytes = narrow::RingBytes(kTileRows, narrow::kRescoreDepth, 1);

// What the host ranks of one vector at most.
uint32_t HostCandidates(uint32_t keep) { return std::max(keep, 1024U); }

// The most rows for which every result is kept: as many as one block selects from, or so few that
// rescoring would take a quarter of them.
uint32_t FewRows(uint32_t keep, uint32_t group_rows) {
  return std::max(kSelectSpan, 4 * keep * group_rows);
}

// Of `count` values for each vector, and of the rounds that select from them.
template <typename Value>
size_t RoundsCost(uint32_t vectors, uint32_t count, uint32_t keep) {
  size_t cost = Arena::Cost<Value>(size_t{vectors} * count);
  do {
    count = SelectedCount(count, keep);
    cost += Arena::Cost<Candidate>(size_t{vectors} * count);
  } while (count > keep);
  return cost;
}

}  // namespace

bool Selection::HasManyRows(uint32_t rows, uint32_t keep) {
  return keep > 0 && rows > FewRows(keep, wide::kWarpgroupRows);
}

size_t Selection::ResultCost(uint32_t keep) { return Arena::Cost<Candidate>(HostCandidates(keep)); }

size_t Selection::WantedScratch(uint32_t rows, uint32_t keep) {
  return RoundsCost<double>(1, std::min(rows, FewRows(keep, wide::kWarpgroupRows)), keep);
}

bool Selection::KeepsEveryResult(const Job& job, const Request& request) const {
  const KernelShape& shape = request.kernel.shape();
  const uint32_t chains = job.order.Chains(job.units);
  const bool can_rescore = shape.group_rows() >= kTileRows && chains <= narrow::kMaxChains &&
                           chains * kRescoreWarpBytes <= gpu_.limits.shared_bytes;
  return !can_rescore || job.rows <= FewRows(request.keep, shape.group_rows());
}

size_t Selection::ScratchCost(const Job& job, const Request& request) const {
  const auto [kernel, vectors, keep] = request;
  if (KeepsEveryResult(job, request)) return RoundsCost<double>(vectors, job.rows, keep);
  const uint32_t group_rows = kernel.shape().group_rows();
  return std::max(RoundsCost<double>(vectors, FewRows(keep, group_rows), keep),
                  RoundsCost<float>(vectors, CeilDiv(job.rows, group_rows), keep) +
                      RoundsCost<double>(vectors, keep * group_rows, keep));
}

Selection::Places Selection::Add(const Job& job, const Request& request, Arena& scratch,
                                 Arena& results) {
  const auto [kernel, vectors, keep] = request;
  const uint32_t group_rows = kernel.shape().group_rows();
  const auto take = [&scratch, each = size_t{request.vectors}](size_t bytes) {
    return MutableBytes(scratch.Take<uint8_t>(each * bytes), each * bytes);
  };
  Places places;
  SelectArguments rows{.type = Input::kUnrounded, .keep = keep};
  if (KeepsEveryResult(job, request)) {
    places.results = take(job.rows * sizeof(double));
    rows.input = places.results.data();
    rows.count = job.rows;
  } else {
    const uint32_t groups = CeilDiv(job.rows, group_rows);
    places.type = OutputType::kGroupMaxima;
    places.results = take(groups * sizeof(float));
    rows.groups = AddRounds({.type = Input::kGroupMaxima,
                             .input = places.results.data(),
                             .count = groups,
                             .keep = keep},
                            vectors, keep, scratch, scratch)
                      .data();
    rows.group_rows = group_rows;
    rows.count = keep * group_rows;
    RescoreArguments rescore{.job = job,
                             .first_vector = job.vector_count - vectors,
                             .pass_vectors = kernel.shape().vectors,
                             .group_rows = group_rows,
                             .groups = rows.groups,
                             .values = scratch.Take<double>(size_t{vectors} * rows.count)};
    rescore.job.parts = job.order.Chains(job.units);
    rescore.job.slice_ends = job.order.SliceEnds();
    rows.input = rescore.values;
    steps_.push_back({rescore,
                      gpu_.kernels.rescore,
                      {.blocks = {rows.count / kTileRows, vectors},
                       .threads = rescore.job.parts * kWarpSize,
                       .shared_bytes = rescore.job.parts * kRescoreWarpBytes,
                       .overlap = gpu_.overlaps_launches}});
  }
  places.candidates = AddRounds(rows, vectors, HostCandidates(keep), scratch, results);
  // Sorted candidates take the host a third of the time.
  std::get<SelectArguments>(steps_.back().arguments).sorts = Sorts(keep);
  return places;
}

std::span<const Candidate> Selection::AddRounds(SelectArguments round, uint32_t vectors,
                                                uint32_t enough, Arena& scratch, Arena& last) {
  while (true) {
    const uint32_t count = SelectedCount(round.count, round.keep);
    round.kept = (count <= enough ? last : scratch).Take<Candidate>(size_t{vectors} * count);
    steps_.push_back({round,
                      SelectKernel(round.type),
                      {.blocks = {CeilDiv(round.count, kSelectSpan), vectors},
                       .threads = kSelectThreads,
                       .overlap = gpu_.overlaps_launches}});
    if (count <= enough) return {round.kept, size_t{vectors} * count};
    round = {.type = Input::kCandidates, .input = round.kept, .count = count, .keep = round.keep};
  }
}

absl::Status Selection::Launch(cudaStream_t stream) const {
  for (const Step& step : steps_) {
    const void* arguments =
        std::visit([](const auto& some) -> const void* { return &some; }, step.arguments);
    RETURN_IF_ERROR(cuda::Launch(step.kernel, step.shape, arguments, stream));
  }
  return absl::OkStatus();
}

}  // namespace gemvd::cuda
