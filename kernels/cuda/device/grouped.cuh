// The kernel for many small matrices of one shape with a few vectors each, such as the experts that
// a batch of tokens reaches. It gives only F32 results.
//
// The narrow kernel would start a block for every tile, and on short rows such a block spends half
// of its life starting and ending. Here each SM has one block for the whole launch, with an equal
// run of all the jobs' tiles. It keeps the vectors of those jobs in shared memory. Its warps take
// turns at the tiles, sum each one whole, and fetch the next meanwhile, so none waits for another.

#ifndef GEMVD_KERNELS_CUDA_DEVICE_GROUPED_CUH_
#define GEMVD_KERNELS_CUDA_DEVICE_GROUPED_CUH_

#include <cstdint>

#include "kernels/cuda/device/multipliers.cuh"
#include "kernels/cuda/device/ptx.cuh"
#include "kernels/cuda/device/results.cuh"
#include "kernels/cuda/device/unit_ring.cuh"
#include "kernels/cuda/device/weight_unit.cuh"
#include "kernels/cuda/geometry.h"
#include "kernels/cuda/job.h"

namespace gemvd::cuda::grouped {

// Goes through one warp's tiles.
struct Cursor {
  __device__ Cursor(const GroupedTable& table, uint32_t first, uint32_t end)
      : job(first / Tiles(table.rows)), tile(first - job * Tiles(table.rows)), left(end - first) {}

  __device__ void Advance(const GroupedTable& table) {
    const uint32_t warps = blockDim.x / kWarpSize;
    left -= warps;
#pragma unroll 1
    for (tile += warps; tile >= Tiles(table.rows); tile -= Tiles(table.rows)) ++job;
  }

  uint32_t job;
  uint32_t tile;
  // The block's tiles from this one on.
  int left;
};

// The units of one warp's tiles, one after another, with kDepth of them on their way.
class UnitStream {
 public:
  // `ring` is a shared address.
  __device__ UnitStream(const GroupedTable& table, Cursor cursor, uint32_t ring)
      : table_(table), ring_(ring, ptx::KeepInL2(0)), next_(cursor) {
#pragma unroll 1
    for (uint32_t i = 0; i < kDepth; ++i) Refill();
  }

  __device__ void Take(WeightShare (&halves)[2]) {
    ring_.Take(halves);
    Refill();
  }

 private:
  __device__ void Refill() {
    if (units_left_ == 0) StartTile();
    ring_.Fetch(/*wanted=*/units_left_-- > 0);
  }

  __device__ void StartTile() {
    if (next_.left <= 0) return;
    units_left_ = table_.units;
    ring_.Seek(table_.jobs[next_.job].tiles + uint64_t{next_.tile} * (table_.units * kUnitBytes));
    next_.Advance(table_);
  }

  const GroupedTable& table_;
  UnitRing<kDepth> ring_;
  Cursor next_;
  // In the tile that is being fetched. Negative after the last.
  int units_left_ = 0;
};

using TileSums = SumFragment[2];

// Adds `from` to `to`, and leaves it zero.
__device__ inline void MoveSums(TileSums& from, TileSums& to) {
#pragma unroll
  for (uint32_t i = 0; i < 8; ++i) {
    to[i / 4].sums[i % 4] += from[i / 4].sums[i % 4];
    from[i / 4].sums[i % 4] = 0;
  }
}

// As SumOrder says. `vectors` is the shared address of `count` of them.
template <typename Codec>
__device__ inline void SumTile(const GroupedTable& table, UnitStream& stream, uint32_t vectors,
                               uint32_t count, TileSums& total) {
  // Where there is no such vector, the last one stands in.
  uint32_t row = vectors + LaneMatrixRow(min(LaneId() % kGroupVectors, count - 1), count);
  TileSums chain = {};
  TileSums slice = {};
  uint32_t chains = 0;
#pragma unroll 1
  for (int left = table.units; left > 0; left -= table.order.chain_units) {
    int units = min(left, int{table.order.chain_units});
#pragma unroll 1
    do {
      WeightShare shares[2];
      VectorFragments b;
      LoadVectorFragments(row, count, b);
      stream.Take(shares);
#pragma unroll
      for (uint32_t half = 0; half < 2; ++half) {
        WeightFragments a;
        shares[half].template Decode<Codec>(a);
#pragma unroll
        for (uint32_t i = 0; i < kUnitBlocks; ++i) ptx::Mma(chain[half], a[i], b[i]);
      }
      row += count * kVectorUnitBytes;
    } while (--units > 0);
    MoveSums(chain, slice);
    if (++chains == table.order.slice_chains) {
      MoveSums(slice, total);
      chains = 0;
    }
  }
  MoveSums(slice, total);
}

// As Epilogue does, but straight from the fragments.
__device__ inline void StoreTile(const GroupedJob& job, const Output* outputs, uint32_t first_row,
                                 uint32_t rows, TileSums& total) {
  constexpr uint32_t kLaneRows = 4;
  first_row += LaneId() / 4;
  double bias[kLaneRows] = {};
  if (job.bias != nullptr) {
#pragma unroll
    for (uint32_t r = 0; r < kLaneRows; ++r) bias[r] = job.bias[min(first_row + 8 * r, rows - 1)];
  }
#pragma unroll
  for (uint32_t i = 0; i < 2; ++i) {
    const uint32_t vector = LaneId() % 4 * 2 + i;
    if (vector >= job.vector_count) break;
    const Output output = outputs[vector];
    __builtin_assume(__isGlobal(output.c));
    float* const c = static_cast<float*>(output.c) + first_row;
    float results[kLaneRows];
#pragma unroll
    for (uint32_t r = 0; r < kLaneRows; ++r) {
      const double sum = total[r / 2].sums[r % 2 * 2 + i];
      results[r] = static_cast<float>(fma(sum, output.factor, bias[r]));
    }
#pragma unroll
    for (uint32_t r = 0; r < kLaneRows; ++r) {
      if (first_row + 8 * r < rows) c[8 * r] = results[r];
    }
  }
}

// Static, because kernel sets that share a codec are built for different GPUs. The bounds keep a
// thread to 64 registers.
template <typename Codec>
static __global__ void __launch_bounds__(32 * kWarpSize, 1)
    Gemv(const __grid_constant__ GroupedTable table) {
  extern __shared__ __align__(128) uint8_t shared_memory[];
  const uint32_t warp = WarpId();
  const uint32_t first = table.FirstTile(blockIdx.x, gridDim.x);
  const uint32_t end = table.FirstTile(blockIdx.x + 1, gridDim.x);
  Cursor cursor(table, first + warp, end);
  const uint32_t rings = ptx::SharedAddress(shared_memory);
  UnitStream stream(table, cursor, rings + warp * kRingBytes);

  const GroupedTable::Offsets own = table.MemoryOfTiles(first, end);
  // The shared address at which the table's memory would begin, if the block had all of it.
  const uint32_t memory = rings + blockDim.x / kWarpSize * kRingBytes - own.begin;
  ptx::WaitForPreviousLaunch();
  ptx::AllowNextLaunch();
  for (uint32_t i = own.begin + threadIdx.x * sizeof(uint4); i < own.end;
       i += blockDim.x * sizeof(uint4)) {
    ptx::CopyAsync(memory + i, table.memory + i);
  }
  ptx::WaitForCopies();
  __syncthreads();

#pragma unroll 1
  for (; cursor.left > 0; cursor.Advance(table)) {
    const GroupedJob& job = table.jobs[cursor.job];
    const uint32_t outputs = memory + job.offset;
    TileSums total = {};
    SumTile<Codec>(table, stream, outputs + Job::VectorsOffset(job.vector_count), job.vector_count,
                   total);
    StoreTile(job, ptx::SharedPointer<Output>(outputs), cursor.tile * kTileRows, table.rows, total);
  }
}

}  // namespace gemvd::cuda::grouped

#endif  // GEMVD_KERNELS_CUDA_DEVICE_GROUPED_CUH_
