#include <algorithm>
#include <functional>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_format.h>

#include "kernels/bench/bench.h"
#include "kernels/bench/graph_timer.h"
#include "kernels/bench/read_floor.h"
#include "kernels/bench/rivals.h"
#include "kernels/cuda/lane.h"
#include "kernels/cuda/work.h"

namespace gemvd::bench {
namespace {

using cuda::Arena;
using cuda::CudaWeight;

class CudaBench : public Bench {
 public:
  explicit CudaBench(cuda::Gpu gpu) : gpu_(std::move(gpu)) {}

  absl::Status Open(const std::vector<std::string>& peer_paths) {
    RETURN_IF_ERROR(UseKernels(cuda::BestKernels(gpu_.card.architecture), gpu_));
    ASSIGN_OR_RETURN(loader_, cuda::WeightLoader::Create(gpu_));
    ASSIGN_OR_RETURN(auto resources, cuda::LaneResources::Create(gpu_));
    lane_ = std::make_unique<cuda::CudaLane>(std::move(resources));
    stream_ = lane_->stream();
    ASSIGN_OR_RETURN(rivals_.emplace_back(), NewCublasRival());
    for (const std::string& path : peer_paths) {
      ASSIGN_OR_RETURN(rivals_.emplace_back(), LoadPeer(path));
    }
    return absl::OkStatus();
  }

  std::string device_name() const override { return gpu_.card.name; }

  absl::StatusOr<Timing> Measure(Problem& problem) override {
    if (problem.description().weights > ReadArguments::kMaxBuffers ||
        problem.description().shape.m > cuda::JobTable::kMaxJobRows) {
      return absl::InvalidArgumentError("one launch takes at most 64 weights and 2^25 rows");
    }
    RETURN_IF_ERROR(problem.Load(std::bind_front(&cuda::WeightLoader::Load, loader_.get())));
    Timing timing{.kernel = Describe(problem)};
    ASSIGN_OR_RETURN(timing.read_us, TimeReadOf(problem));
    RETURN_IF_ERROR(TimeKernels(problem, timing));
    ASSIGN_OR_RETURN(timing.host_us, TimeLane(problem));
    for (const auto& rival : rivals_) {
      ASSIGN_OR_RETURN(const auto us, rival->Time(problem.description(), stream_));
      timing.rivals.emplace_back(rival->name(), us);
    }
    return timing;
  }

 private:
  std::string Describe(const Problem& problem) const {
    const Case& description = problem.description();
    std::vector<cuda::Work> works(
        description.matrices(),
        {.weight = static_cast<const CudaWeight*>(problem.batches()[0][0].weight),
         .rows = description.shape.m,
         .vector_count = std::min(description.vectors, cuda::JobTable::kMaxJobVectors),
         .only_maxima = cuda::Selection::HasManyRows(description.shape.m, description.top_k)});
    ChooseKernels(works, gpu_.limits);
    const cuda::Work& work = works.front();
    const cuda::SumOrder& order = work.weight->order();
    return absl::StrFormat("%s, %d chains in %d slices", KernelName(work.kernel),
                           order.Chains(work.units()), order.Slices(work.units()));
  }

  absl::StatusOr<double> TimeReadOf(const Problem& problem) const {
    const Case& description = problem.description();
    return TimeRead(
        stream_, problem.batches().size(), description.shape.bytes(), [&](uint32_t copy) {
          const Problem::Batch& batch = problem.batches()[copy];
          std::vector<const void*> buffers(description.weights);
          for (size_t i = 0; i < buffers.size(); ++i) {
            const Product& product = batch[i * batch.size() / buffers.size()];
            buffers[i] =
                static_cast<const CudaWeight*>(product.weight)->arrays().tiles.contiguous();
          }
          return buffers;
        });
  }

  // From vectors on the device to results there, through the server's own lane. It takes device
  // memory as it would a caller's pinned memory. Top rows still go to the host.
  absl::Status TimeKernels(Problem& problem, Timing& timing) const {
    std::vector<Problem::Batch> batches = problem.batches();
    const VectorView& model = batches[0][0].vector;
    const MutableBytes results = problem.results();
    const size_t bytes = Arena::Cost<uint8_t>(results.size()) +
                         batches[0].size() * (Arena::Cost<uint8_t>(model.values.size()) +
                                              Arena::Cost<uint8_t>(model.block_scales.size()));
    ASSIGN_OR_RETURN(const auto memory, cuda::NewDeviceMemory(bytes));
    Arena device(memory.get(), bytes);
    absl::Status copied;
    const auto to_device = [&](Bytes host) {
      const MutableBytes copy(device.Take<uint8_t>(host.size()), host.size());
      copied.Update(cuda::ToStatus(
          cudaMemcpyAsync(copy.data(), host.data(), host.size(), cudaMemcpyDefault, stream_),
          "cudaMemcpyAsync"));
      return copy;
    };
    const MutableBytes device_results = to_device(results);
    const bool ranked = problem.description().top_k > 0;
    for (size_t i = 0; i < batches[0].size(); ++i) {
      VectorView vector = batches[0][i].vector;
      vector.values = to_device(vector.values);
      vector.block_scales = to_device(vector.block_scales);
      for (Problem::Batch& batch : batches) {
        batch[i].vector = vector;
        if (!ranked)
          batch[i].c =
              device_results.subspan(batch[i].c.data() - results.data(), batch[i].c.size());
      }
    }
    RETURN_IF_ERROR(copied);
    gpu_.pinned->Add({memory.get(), bytes});
    const absl::Cleanup forget = [&] { gpu_.pinned->Remove(memory.get()); };

    ASSIGN_OR_RETURN(const BatchReport report, lane_->Run(batches.back()));
    if (report.launches > 1)
      return absl::InvalidArgumentError("the case does not fit in one trip to the GPU");
    if (!ranked)
      RETURN_IF_CUDA_ERROR(
          cudaMemcpy(results.data(), device_results.data(), results.size(), cudaMemcpyDefault));
    RETURN_IF_ERROR(problem.CheckResults());
    const auto time = [&](bool convert) {
      return TimeInGraph(stream_, batches.size(),
                         [&](uint32_t copy) { return lane_->LaunchAgain(batches[copy], convert); });
    };
    ASSIGN_OR_RETURN(timing.us, time(/*convert=*/false));
    ASSIGN_OR_RETURN(timing.converting_us, time(/*convert=*/true));
    return absl::OkStatus();
  }

  absl::StatusOr<double> TimeLane(Problem& problem) const {
    // Fewer of a long batch.
    std::vector<double> times(
        problem.description().bytes() * problem.description().vectors < 2e10 ? 101 : 21);
    absl::Status status;
    for (size_t i = 0; i < times.size(); ++i) {
      const Problem::Batch& batch = problem.batches()[i % problem.batches().size()];
      times[i] = WallMicroseconds([&] { status.Update(lane_->Run(batch).status()); });
    }
    RETURN_IF_ERROR(status);
    RETURN_IF_ERROR(problem.CheckResults());
    return Median(times);
  }

  cuda::Gpu gpu_;
  std::unique_ptr<cuda::WeightLoader> loader_;
  std::unique_ptr<cuda::CudaLane> lane_;
  cudaStream_t stream_ = nullptr;  // The lane's.
  std::vector<std::unique_ptr<Rival>> rivals_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Bench>> NewCudaBench(int ordinal,
                                                    const std::vector<std::string>& peer_paths) {
  ASSIGN_OR_RETURN(cuda::Gpu gpu, cuda::OpenGpu(ordinal));
  auto bench = std::make_unique<CudaBench>(std::move(gpu));
  RETURN_IF_ERROR(bench->Open(peer_paths));
  return bench;
}

}  // namespace gemvd::bench
