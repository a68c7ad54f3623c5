#include "kernels/bench/device_check.h"

#include <functional>
#include <string>
#include <vector>

#include <absl/strings/str_format.h>

#include "base/status_macros.h"
#include "kernels/bench/problem.h"
#include "kernels/open_backend.h"

namespace gemvd::bench {
namespace {

// Between them they use the narrow, wide and top-k kernels.
constexpr Shape kCheckedShape = {.m = 7168, .k = 16384};
constexpr Case kCheckedCases[] = {
    {.shape = kCheckedShape},
    {.shape = kCheckedShape, .vectors = 8, .float_type = FloatType::kF16},
    {.shape = kCheckedShape, .vectors = 64, .float_type = FloatType::kBF16},
    {.shape = {.m = 150'000, .k = 768}, .float_type = FloatType::kF32, .top_k = 100}};

// The median microseconds of a batch, from the host's memory to the host's memory.
absl::StatusOr<double> CheckAndTime(const Case& description, Backend& backend, Lane& lane) {
  constexpr size_t kLeastRuns = 3;
  constexpr size_t kMostRuns = 200;
  constexpr double kEnoughMicroseconds = 200'000;
  Problem problem(description);
  RETURN_IF_ERROR(problem.Load(std::bind_front(&Backend::Load, &backend)));
  std::vector<double> times;
  absl::Status status;
  double spent = 0;
  while (times.size() < kLeastRuns || (times.size() < kMostRuns && spent < kEnoughMicroseconds)) {
    const Problem::Batch& batch = problem.batches()[times.size() % problem.batches().size()];
    times.push_back(WallMicroseconds([&] { status.Update(lane.Run(batch).status()); }));
    spent += times.back();
  }
  RETURN_IF_ERROR(status);
  RETURN_IF_ERROR(problem.CheckResults());
  return Median(times);
}

}  // namespace

absl::Status CheckDevice(std::string_view device, std::ostream& report) {
  ASSIGN_OR_RETURN(const OpenedBackend opened, OpenBackend(device));
  const BackendInfo& info = opened.backend->info();
  report << "Device: " << opened.choice << "\n";
  if (!info.details.empty()) report << "Details: " << info.details << "\n";
  report << "Memory for weights: " << (info.default_memory_budget_bytes >> 20) << " MiB\n";
  for (const std::string& warning : opened.warnings) report << "Warning: " << warning << "\n";

  ASSIGN_OR_RETURN(const std::unique_ptr<Lane> lane, opened.backend->NewLane());
  report << "\n       M x K  vectors  top_k  microseconds  GB/s of weights\n";
  for (const Case& each : kCheckedCases) {
    const std::string shape = absl::StrFormat("%dx%d", each.shape.m, each.shape.k);
    report << absl::StrFormat("%12s %8d %6d ", shape, each.vectors, each.top_k) << std::flush;
    ASSIGN_OR_RETURN(const double us, CheckAndTime(each, *opened.backend, *lane));
    report << absl::StrFormat("%13.1f %16.1f\n", us, each.bytes() / us / 1e3);
  }
  report << "\nThe results agree with the float64 reference.\n";
  if (opened.warnings.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError("gemvd would serve, but not at its best; see the warnings");
}

}  // namespace gemvd::bench
