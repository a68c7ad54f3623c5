// Brings vectors from pinned host memory into the layout of layout.h, as FP16: it checks, scales
// and converts them. A block takes one vector. Unlike the copy engine, a kernel lets the product
// start, and fetch weights, while it runs. In a feed-forward block, it also applies the activation.

#include <cuda_fp16.h>

#include <cstdint>

#include "kernels/cuda/device/codecs.cuh"
#include "kernels/cuda/device/ptx.cuh"
#include "kernels/cuda/kernel_set.h"

namespace gemvd::cuda {
namespace {

using Type = Conversion::Type;

// Each trip over PCIe takes more than a microsecond, so a thread starts many loads at once.
constexpr uint32_t kLoads = 8;

// Stores elements 2 * pair and 2 * pair + 1.
__device__ void StorePair(const Conversion& vector, uint32_t pair, HalfPair value) {
  const uint32_t block = pair / kBlockPairs;
  const uint32_t row = block / kUnitBlocks * kBlockPairs + pair % kBlockPairs;
  reinterpret_cast<HalfPair*>(
      vector.to)[row * vector.pass_count * kUnitBlocks + block % kUnitBlocks] = value;
}

// Says that the vector was multiplied by 2^shift.
__device__ void StoreFactor(const Conversion& vector, int shift, bool finite) {
  if (threadIdx.x != 0) return;
  Output output = vector.output;
  output.factor = finite ? ldexp(output.factor, -shift) : nan("");
  *vector.output_to = output;
  if (vector.factor_to != nullptr) *vector.factor_to = output.factor;
}

// As the weights are decoded: exactly, and kDecodeLoss times too small.
__device__ void ConvertNvfp4(const Conversion& vector) {
  static_assert(kDecodeLoss == 1 << 7);
  StoreFactor(vector, -7, /*finite=*/true);
  constexpr uint32_t kBlocks = kLoads / 2;
  const uint32_t blocks = vector.k / kBlockColumns;
#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < blocks; first += kBlocks * blockDim.x) {
    uint64_t codes[kBlocks];
    int8_t scales[kBlocks];
#pragma unroll
    for (uint32_t i = 0, block = first; i < kBlocks; ++i, block += blockDim.x) {
      codes[i] = block < blocks ? reinterpret_cast<const uint64_t*>(vector.values)[block] : 0;
      scales[i] = block < blocks ? static_cast<int8_t>(vector.scales[block]) : 0;
    }
#pragma unroll
    for (uint32_t i = 0, block = first; i < kBlocks; ++i, block += blockDim.x) {
      if (block >= blocks) continue;
#pragma unroll
      for (uint32_t pair = 0; pair < kBlockPairs; ++pair) {
        const auto byte = static_cast<uint8_t>(codes[i] >> (8 * pair));
        const uint32_t word = MaskCodec::Place(byte & 15, 0, 0) | MaskCodec::Place(byte >> 4, 0, 1);
        StorePair(vector, block * kBlockPairs + pair, Scale(word, WidenScale(scales[i])));
      }
    }
  }
}

// 16 bytes of a float vector.
template <Type kType>
struct FloatPiece {
  static constexpr uint32_t kPairs = kType == Type::kF32 ? 2 : 4;

  __device__ float2 Pair(uint32_t i) const {
    const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
    if constexpr (kType == Type::kF32) {
      return {__uint_as_float(words[2 * i]), __uint_as_float(words[2 * i + 1])};
    } else if constexpr (kType == Type::kF16) {
      return __half22float2(AsHalf2(words[i]));
    } else {
      return {__uint_as_float(words[i] << 16), __uint_as_float(words[i] & 0xFFFF0000)};
    }
  }

  uint4 bits;
};

// These order as the magnitudes do, with infinity and NaN last.
__device__ uint32_t MagnitudeBits(float value) { return __float_as_uint(value) & 0x7FFFFFFF; }

__device__ uint32_t BlockMax(uint32_t value) {
  __shared__ uint32_t maxima[kConvertThreads / kWarpSize];
  value = __reduce_max_sync(~0U, value);
  if (LaneId() == 0) maxima[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return __reduce_max_sync(~0U, LaneId() < blockDim.x / kWarpSize ? maxima[LaneId()] : 0);
}

// The power of two by which to multiply a float vector.
__device__ int ChooseShift(Type type, float largest) {
  const int shift = largest == 0 ? 0 : 14 - ilogbf(largest);
  // F16 must stay exact, so it only moves up: away from subnormals, beside which the tensor cores
  // keep fewer bits of the other terms.
  return type == Type::kF16 ? max(shift, 0) : shift;
}

// A full block's registers hold 64 KiB. Only what a vector has beyond that is read twice.
// read(i) gives the bits of piece i.
template <Type kType, typename Read>
__device__ void ConvertFloats(const Conversion& vector, Read read) {
  using Piece = FloatPiece<kType>;
  const uint32_t round_pieces = kLoads * blockDim.x;
  const uint32_t count = vector.k / 2 / Piece::kPairs;
  const uint32_t rounds = CeilDiv(count, round_pieces);
  Piece pieces[kLoads];
  const auto load = [&](uint32_t round) {
#pragma unroll
    for (uint32_t i = 0; i < kLoads; ++i) {
      const uint32_t index = round * round_pieces + i * blockDim.x + threadIdx.x;
      pieces[i] = index < count ? Piece{read(index)} : Piece{};
    }
  };

  uint32_t largest_bits = 0;
#pragma unroll 1
  for (uint32_t round = rounds; round-- > 0;) {
    load(round);
#pragma unroll
    for (uint32_t i = 0; i < kLoads * Piece::kPairs; ++i) {
      const float2 x = pieces[i / Piece::kPairs].Pair(i % Piece::kPairs);
      largest_bits = max(largest_bits, max(MagnitudeBits(x.x), MagnitudeBits(x.y)));
    }
  }
  const float largest = __uint_as_float(BlockMax(largest_bits));
  const bool finite = isfinite(largest);
  const int shift = finite ? ChooseShift(kType, largest) : 0;
  StoreFactor(vector, shift, finite);

  // Two factors, because one float cannot lift the least subnormal to 2^14.
  const float gains[] = {ldexpf(1, shift / 2), ldexpf(1, shift - shift / 2)};
#pragma unroll 1
  for (uint32_t round = 0; round < rounds; ++round) {
    if (round > 0) load(round);
#pragma unroll
    for (uint32_t i = 0; i < kLoads; ++i) {
      const uint32_t index = round * round_pieces + i * blockDim.x + threadIdx.x;
      if (index >= count) continue;
#pragma unroll
      for (uint32_t pair = 0; pair < Piece::kPairs; ++pair) {
        const float2 x = pieces[i].Pair(pair);
        const __half2 scaled =
            __floats2half2_rn(x.x * gains[0] * gains[1], x.y * gains[0] * gains[1]);
        StorePair(vector, index * Piece::kPairs + pair, finite ? AsPair(scaled) : 0);
      }
    }
  }
}

__device__ void CopyBytes(const Conversion& copy) {
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < copy.k / sizeof(uint4); i += blockDim.x) {
    reinterpret_cast<uint4*>(copy.to)[i] = __ldg(reinterpret_cast<const uint4*>(copy.values) + i);
  }
}

// Puts a vector that is already converted among those of a job.
__device__ void Gather(const Conversion& vector) {
  static_assert(kMatrixRowBytes == sizeof(uint4));
  const auto* const from = reinterpret_cast<const uint4*>(vector.values + Job::VectorsOffset(1));
  // A power of two or NaN, so the factor is what converting the vector here would give.
  const double gain = reinterpret_cast<const Output*>(vector.values)->factor;
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < Units(vector.k) * kBlockPairs; i += blockDim.x) {
    reinterpret_cast<uint4*>(vector.to)[i * vector.pass_count] = __ldcg(from + i);
  }
  if (threadIdx.x != 0) return;
  Output output = vector.output;
  output.factor *= gain;
  *vector.output_to = output;
}

// Not inlined, as ConvertFloats would repeat every activation 64 times.
__device__ __noinline__ uint4 HiddenPiece(Nonlinearity nonlinearity, const float* sums,
                                          uint32_t size, uint32_t piece) {
  const auto bits = [&](uint32_t i) {
    return __float_as_uint(Hidden(nonlinearity, sums, size, 4 * piece + i));
  };
  return {bits(0), bits(1), bits(2), bits(3)};
}

__device__ void ConvertStoredFloats(const Conversion& vector) {
  const auto read = [&](uint32_t piece) {
    return reinterpret_cast<const uint4*>(vector.values)[piece];
  };
  if (vector.type == Type::kF16) {
    ConvertFloats<Type::kF16>(vector, read);
  } else if (vector.type == Type::kBF16) {
    ConvertFloats<Type::kBF16>(vector, read);
  } else {
    ConvertFloats<Type::kF32>(vector, read);
  }
}

__device__ void PadToUnit(const Conversion& vector) {
  const uint32_t pair = vector.k / 2 + threadIdx.x;
  if (pair < RoundUp(vector.k, kUnitColumns) / 2) StorePair(vector, pair, 0);
}

__global__ void __launch_bounds__(kConvertThreads, 2)
    Convert(const __grid_constant__ ConversionTable table) {
  ptx::AllowNextLaunch();
  const Conversion vector = table.conversions[blockIdx.x];
  if (vector.type == Type::kBytes) {
    CopyBytes(vector);
  } else {
    vector.type == Type::kNvfp4 ? ConvertNvfp4(vector) : ConvertStoredFloats(vector);
    PadToUnit(vector);
  }
  // The product waits only for the last launch of conversions, so each waits for the one before.
  ptx::WaitForPreviousLaunch();
}

__global__ void __launch_bounds__(kConvertThreads, 2) ConvertListed(const ListedConversion* list) {
  ptx::AllowNextLaunch();
  const ListedConversion listed = ReadForBlock(list[blockIdx.x]);
  const Conversion& vector = listed.conversion;
  ptx::WaitForPreviousLaunch();
  if (vector.type == Type::kHidden) {
    const auto* const sums = reinterpret_cast<const float*>(vector.values);
    ConvertFloats<Type::kF32>(vector, [&](uint32_t piece) {
      return HiddenPiece(listed.nonlinearity, sums, vector.k, piece);
    });
    PadToUnit(vector);
  } else {
    Gather(vector);
  }
}

}  // namespace

const void* ConvertKernel() { return reinterpret_cast<const void*>(Convert); }

const void* ConvertListedKernel() { return reinterpret_cast<const void*>(ConvertListed); }

}  // namespace gemvd::cuda
