#include "kernels/cuda/work.h"

#include <algorithm>
#include <array>
#include <bit>

namespace gemvd::cuda {
namespace {

static_assert(kBlockColumns == kBlockSize);

Conversion::Type TypeOf(const VectorView& vector) {
  if (vector.is_nvfp4()) return Conversion::Type::kNvfp4;
  if (vector.float_type == FloatType::kF32) return Conversion::Type::kF32;
  return vector.float_type == FloatType::kF16 ? Conversion::Type::kF16 : Conversion::Type::kBF16;
}

}  // namespace

Job Work::ToJob() const {
  Job job = weight->MatrixJob(matrix);
  job.base_row = first_row;
  job.rows = std::min(rows, JobTable::kMaxJobRows);
  job.vector_count = vector_count;
  job.only_maxima = only_maxima;
  return job;
}

Conversion Work::ToConversion(const Job& job, uint32_t index, const VectorView& vector,
                              Output output, double* factor_to) const {
  output.factor = kDecodeLoss * vector.scale * weight->tensor_scale(matrix);
  return {.values = vector.values.data(),
          .scales = vector.block_scales.data(),
          .to = job.VectorAddress(index, kernel.shape().vectors),
          .output_to = reinterpret_cast<Output*>(job.memory) + index,
          .factor_to = factor_to,
          .output = output,
          .k = weight->shape().k,
          .pass_count = static_cast<uint16_t>(job.PassCount(index, kernel.shape().vectors)),
          .type = TypeOf(vector)};
}

OutputType OutputTypeOf(FloatType type) {
  if (type == FloatType::kF32) return OutputType::kF32;
  return type == FloatType::kF16 ? OutputType::kF16 : OutputType::kBF16;
}

void ChooseKernels(std::span<Work> works, const DeviceLimits& device) {
  // Works with about as many vectors will mostly share a launch, and so the SMs.
  const auto class_of = [](const Work& work) {
    return std::bit_width((work.vector_count - 1) / kGroupVectors);
  };
  constexpr size_t kClasses = std::bit_width(JobTable::kMaxJobVectors / kGroupVectors);
  std::array<double, kClasses> class_bytes{};
  for (const Work& work : works) class_bytes[class_of(work)] += work.weight_bytes();
  // Neighbours of one shape, such as experts, get one kernel for each class, and so one launch.
  while (!works.empty()) {
    const Work& first = works.front();
    const auto end = std::ranges::find_if(works, [&](const Work& work) {
      return work.weight->shape() != first.weight->shape() || work.only_maxima != first.only_maxima;
    });
    const std::span<Work> alike(works.begin(), end);
    std::array<Work, kClasses> largest;
    for (const Work& work : alike) {
      if (work.vector_count > largest[class_of(work)].vector_count) largest[class_of(work)] = work;
    }
    for (Work& work : largest) {
      if (work.vector_count == 0) continue;
      const double copies = class_bytes[class_of(work)] / work.weight_bytes();
      work.kernel = ChooseKernel(work.ToJob(), copies, device);
    }
    for (Work& work : alike) work.kernel = largest[class_of(work)].kernel;
    works = works.subspan(alike.size());
  }
}

void AddCopy(Bytes from, uint8_t* to, std::vector<Conversion>& conversions) {
  // What a block asks for at once.
  constexpr size_t kBlockBytes = 32 << 10;
  for (size_t offset = 0; offset < from.size(); offset += kBlockBytes) {
    conversions.push_back({.values = from.data() + offset,
                           .to = to + offset,
                           .k = static_cast<uint32_t>(std::min(kBlockBytes, from.size() - offset)),
                           .type = Conversion::Type::kBytes});
  }
}

Conversion ConversionAlone(const VectorView& vector, uint32_t k, uint8_t* memory,
                           double* factor_to) {
  return {.values = vector.values.data(),
          .to = memory + Job::VectorsOffset(1),
          .output_to = reinterpret_cast<Output*>(memory),
          .factor_to = factor_to,
          .output = {.factor = 1},
          .k = k,
          .pass_count = 1,
          .type = TypeOf(vector)};
}

uint32_t BusyThreads(const Conversion& conversion) {
  using enum Conversion::Type;
  const Conversion::Type type = conversion.type;
  // What a thread takes at a time.
  const uint32_t each = type == kF32 || type == kHidden    ? 4
                        : type == kNvfp4 || type == kBytes ? 16
                                                           : 8;
  return std::min(RoundUp(conversion.k / each, kWarpSize), kConvertThreads);
}

absl::Status Convert(std::span<const Conversion> conversions, const Gpu& gpu, cudaStream_t stream,
                     bool overlap) {
  while (!conversions.empty()) {
    const uint32_t count = std::min<size_t>(conversions.size(), ConversionTable::kMaxConversions);
    ConversionTable table{};
    std::copy_n(conversions.begin(), count, table.conversions);
    const LaunchShape shape{
        .blocks = count,
        .threads = BusyThreads(std::ranges::max(conversions.first(count), {}, BusyThreads)),
        .overlap = overlap && gpu.overlaps_launches};
    RETURN_IF_ERROR(Launch(ConvertKernel(), shape, &table, stream));
    overlap = true;
    conversions = conversions.subspan(count);
  }
  return absl::OkStatus();
}

}  // namespace gemvd::cuda
