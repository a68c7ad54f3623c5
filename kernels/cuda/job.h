// What the host tells the kernels: plain data, shared by host and device code.

#ifndef GEMVD_KERNELS_CUDA_JOB_H_
#define GEMVD_KERNELS_CUDA_JOB_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/activation.h"
#include "kernels/cuda/layout.h"

namespace gemvd::cuda {

// A row's products are added in an order that is fixed for each weight and that every kernel
// follows, which is why a vector's bits do not depend on its batch:
//
//   chain   = `chain_units` consecutive units           summed by the tensor cores
//   slice   = 0 + `slice_chains` consecutive chains     in FP32, left to right
//   result  = 0 + slice 0 + slice 1 + ...               likewise
//
// The last chain and the last slice may be shorter. Chains can go to different warps, and slices to
// different SMs.
struct SumOrder {
  uint16_t chain_units = 0;
  uint16_t slice_chains = 0;

  constexpr uint32_t slice_units() const { return chain_units * slice_chains; }
  constexpr uint32_t Chains(uint32_t units) const { return CeilDiv(units, chain_units); }
  constexpr uint32_t SliceEnds() const {
    uint32_t bits = 0;
    for (uint32_t end = slice_chains; end <= 32; end += slice_chains) bits |= 1U << (end - 1);
    return bits;
  }
  constexpr uint32_t Slices(uint32_t units) const { return CeilDiv(units, slice_units()); }
};

enum class OutputType : uint32_t {
  kF16,
  kBF16,
  kF32,
  // For top rows. Each gives NaN in place of rows that are masked or removed.
  kUnrounded,    // Each row's result, as a double.
  kGroupMaxima,  // The largest result of each group of rows, as F32.
};

// Where one vector's results go.
struct Output {
  void* c;
  // For top rows: a bit for each of the job's rows, or null to allow them all.
  const uint8_t* mask;
  // Every scale that applies to the whole sum. Two legal FP32 scales can underflow FP32.
  double factor;
  OutputType type;
};

// Where some consecutive rows of a matrix start.
struct RowAddress {
  const uint8_t* tiles;
  const float* bias;  // Null for zeros.
};

// Some panels of a matrix, times any number of vectors. Its rows, and so its results, are counted
// through those panels alone.
struct Job {
  // The matrix's first tile or, if it has pages, a RowAddress for each.
  const void* weights;
  const float* bias;  // If it has a bias and no pages.
  // | an Output for each vector | the vectors | if `listed`, each panel's first row in the matrix |
  uint8_t* memory;
  uint32_t first_item;  // In its launch.
  // The matrix's row at which the panels start, unless they are listed.
  uint32_t base_row;
  union {
    // Wide: the panel at which to start.
    uint32_t first_row;
    // Narrow: a bit for each chain that ends a slice.
    uint32_t slice_ends;
  };
  uint32_t rows;
  uint16_t units;
  uint16_t vector_count;
  SumOrder order;
  // How many share a row. Narrow: warps, one for each chain. Wide: items, one for each slice, or
  // else 1.
  uint16_t parts;
  // Narrow: the strips of rows in an item. Otherwise the passes.
  uint16_t repeats;
  uint8_t log2_page_rows;  // 0 without pages.
  bool has_bias;
  bool listed;
  // Every vector can do with OutputType::kGroupMaxima, which is all that the scan kernel gives.
  bool only_maxima;

  static constexpr size_t VectorsOffset(uint32_t vector_count) {
    return RoundUp(vector_count * sizeof(Output), 128);
  }
  constexpr size_t vectors_offset() const { return VectorsOffset(vector_count); }
  constexpr size_t list_offset() const {
    return vectors_offset() + size_t{vector_count} * VectorBytes(units);
  }

  // Vectors come in passes of as many as the kernel takes, each interleaved as layout.h says.
  constexpr uint32_t PassCount(uint32_t vector, uint32_t pass_vectors) const {
    return std::min(pass_vectors, vector_count - vector / pass_vectors * pass_vectors);
  }
  constexpr uint8_t* VectorAddress(uint32_t vector, uint32_t pass_vectors) const {
    const uint32_t place = vector % pass_vectors;
    const uint32_t offset = (vector - place) * VectorBytes(units) + place * kMatrixRowBytes;
    return memory + vectors_offset() + offset;
  }
};

// The work of one launch, as items that are each a block's work at one time. It travels as the
// kernel's parameter, which spares each block a trip to memory before it can ask for its weights.
struct JobTable {
  static constexpr uint32_t kMaxJobs = 64;
  // Which keep the number of items within 32 bits.
  static constexpr uint32_t kMaxJobRows = 1U << 25;
  static constexpr uint32_t kMaxJobVectors = 1024;

  uint32_t job_count;
  uint32_t item_count;
  // The share of the weights that should stay in L2 for the next launch.
  float cached_share;
  union {
    // Wide: the stages in each block's ring.
    uint32_t ring_depth;
    // Narrow: the launch ahead is another product of the same step. It has already waited for the
    // vectors, so this one need not wait for it to end before it starts. That saves 4 to 7% of a
    // layer of 128 small experts on an H200.
    bool follows_product;
  };
  // Wide: where items that take one slice leave their sums, as [item][vector][row].
  float* slice_sums;
  Job jobs[kMaxJobs];

  constexpr const Job& JobOf(uint32_t item) const {
    uint32_t low = 0;
    for (uint32_t high = job_count; high - low > 1;) {
      const uint32_t middle = (low + high) / 2;
      (jobs[middle].first_item <= item ? low : high) = middle;
    }
    return jobs[low];
  }
};
static_assert(sizeof(JobTable) <= 4096, "the limit on kernel parameters of older drivers");

// A whole matrix without pages, times up to kGroupVectors.
struct GroupedJob {
  const uint8_t* tiles;
  const float* bias;  // Null for zeros.
  // Of its Job::memory, from the table's.
  uint32_t offset;
  uint32_t vector_count;
};

// The work of one launch of the grouped kernel: jobs of one shape.
struct GroupedTable {
  static constexpr uint32_t kMaxJobs = 168;

  struct Offsets {
    uint32_t begin;
    uint32_t end;
  };

  // That of each job, one after another.
  const uint8_t* memory;
  uint32_t job_count;
  uint32_t rows;
  uint32_t units;
  SumOrder order;
  // After the last comes one with only an offset.
  GroupedJob jobs[kMaxJobs + 1];

  // Tiles are counted through all jobs.
  constexpr uint32_t tile_count() const { return job_count * Tiles(rows); }
  constexpr uint32_t FirstTile(uint32_t block, uint32_t blocks) const {
    return block * (tile_count() / blocks) + std::min(block, tile_count() % blocks);
  }
  constexpr Offsets MemoryOfTiles(uint32_t begin, uint32_t end) const {
    return {jobs[begin / Tiles(rows)].offset, jobs[CeilDiv(end, Tiles(rows))].offset};
  }
};
static_assert(sizeof(GroupedTable) <= 4096, "as for JobTable");

// One vector's way from the bytes that the caller gave to FP16 in a job.
struct Conversion {
  // kBytes is no vector: it copies `k` bytes, a multiple of 16, from `values` to `to`. For
  // kHidden, `values` are the sums that a ListedConversion's nonlinearity turns into the vector.
  // For kConverted, they are the memory of a job that has just this vector. Its Output's factor
  // only undoes the scaling.
  enum class Type : uint8_t { kNvfp4, kF16, kBF16, kF32, kBytes, kHidden, kConverted };

  // In memory that the device can read. The values are aligned to 16 bytes.
  const uint8_t* values;
  const uint8_t* scales;
  // Its first bytes among the `pass_count` vectors of its pass.
  uint8_t* to;
  // Receives `output`, with the factor corrected for the scaling of the vector. That is NaN if the
  // vector is not finite.
  Output* output_to;
  // Receives that factor too, unless null.
  double* factor_to;
  Output output;
  uint32_t k;
  uint16_t pass_count;
  Type type;
};

// A launch's conversions, one for each block.
struct ConversionTable {
  static constexpr uint32_t kMaxConversions = 32;

  Conversion conversions[kMaxConversions];
};

// A conversion of a vector that an earlier launch has left on the device. These are too many for
// a launch's parameters, so each block reads its own from the host while that launch runs.
struct alignas(16) ListedConversion {
  Conversion conversion;
  Nonlinearity nonlinearity;
};

// What AddSlots needs of one token, read in the same way.
struct alignas(16) SlotSum {
  const float* results;  // [slot][width]
  const float* weights;  // [slot]
  void* y;
  uint32_t slots;
  uint32_t width;
  OutputType type;
};

// A row, or a group of rows, that may be among a vector's largest results. NaN stands for none.
struct alignas(16) Candidate {
  double value;
  uint32_t row;
};

}  // namespace gemvd::cuda

#endif  // GEMVD_KERNELS_CUDA_JOB_H_
