#include "kernels/cuda/vectors.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <span>

#include "kernels/nvfp4/codecs.h"
#include "kernels/nvfp4/floats.h"
#include "kernels/nvfp4/quantize.h"
#include "kernels/nvfp4/scan.h"

namespace gemvd::cuda {
namespace {

static_assert(kBlockColumns == kBlockSize);

// A power of two as two factors, because one float cannot lift the least subnormal to 2^14.
using Gain = std::array<float, 2>;

void NarrowPortably(FloatType type, Bytes values, Gain gain, uint8_t* halves) {
  for (size_t i = 0; i < values.size() / SizeOf(type); ++i) {
    const uint16_t half = EncodeF16(LoadFloat(type, values, i) * gain[0] * gain[1]);
    std::memcpy(halves + i * sizeof half, &half, sizeof half);
  }
}

#ifdef __x86_64__
[[gnu::target("avx2,f16c")]] __m256 LoadEight(FloatType type, const uint8_t* values) {
  if (type == FloatType::kF32) return _mm256_loadu_ps(reinterpret_cast<const float*>(values));
  const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(values));
  if (type == FloatType::kF16) return _mm256_cvtph_ps(bits);
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
}

[[gnu::target("avx2,f16c")]] void NarrowWithAvx2(FloatType type, Bytes values, Gain gain,
                                                 uint8_t* halves) {
  for (size_t i = 0; i < values.size(); i += 8 * SizeOf(type), halves += sizeof(__m128i)) {
    const __m256 scaled = LoadEight(type, &values[i]) * gain[0] * gain[1];
    _mm_storeu_si128(reinterpret_cast<__m128i*>(halves),
                     _mm256_cvtps_ph(scaled, _MM_FROUND_TO_NEAREST_INT));
  }
}
#endif

// `values` are whole blocks.
void Narrow(FloatType type, Bytes values, Gain gain, uint8_t* halves) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && HasF16c())
    return NarrowWithAvx2(type, values, gain, halves);
#endif
  NarrowPortably(type, values, gain, halves);
}

// The power of two by which to multiply a float vector.
int ChooseShift(const VectorView& vector) {
  const float largest = LargestMagnitude(vector.float_type, vector.values);
  const int shift = largest == 0 ? 0 : 14 - std::ilogb(largest);
  // F16 must stay exact, so it only moves up: away from subnormals, beside which the tensor cores
  // keep fewer bits of the other terms.
  return vector.float_type == FloatType::kF16 ? std::max(shift, 0) : shift;
}

template <size_t kBytes>
void CopyOrPad(Bytes from, uint8_t* to) {
  if (from.size() >= kBytes) {
    std::memcpy(to, from.data(), kBytes);  // Of a constant size, so inline.
  } else {
    std::fill(CopyBytes(from, to), to + kBytes, 0);
  }
}

void StagePackedQuad(const VectorView& vector, size_t first, uint8_t* quad) {
  CopyOrPad<kQuadScalesOffset>(vector.values.subspan(first / 2), quad);
  CopyOrPad<kQuadBlocks>(vector.block_scales.subspan(first / kBlockSize), quad + kQuadScalesOffset);
}

void PrefetchToL2(const uint8_t* first, size_t bytes) {
  constexpr size_t kLineBytes = 64;
  for (size_t i = 0; i < bytes; i += kLineBytes) __builtin_prefetch(first + i, 0, 2);
  __builtin_prefetch(first + bytes - 1, 0, 2);
}

// The vector is in another core's cache, and its quads are too far apart for the processor to
// foresee. Asking for all of their lines at once halves the time of a large batch.
void PrefetchPacked(const VectorView& vector, uint32_t k, const uint8_t* first_quad,
                    size_t stride) {
  for (size_t quad = 0; quad < CeilDiv(k, kQuadColumns); ++quad) {
    PrefetchToL2(first_quad + quad * stride, QuadBytes(VectorFormat::kNvfp4));
  }
  for (const Bytes part : {vector.block_scales, vector.values})
    PrefetchToL2(part.data(), part.size());
}

void StageHalfQuad(const VectorView& vector, size_t first, size_t k, Gain gain, uint8_t* quad) {
  const size_t columns = std::min<size_t>(kQuadColumns, k - first);
  if (vector.is_nvfp4()) {
    std::array<float, kQuadColumns> values;
    DequantizeBlocks(vector.values.subspan(first / 2, columns / 2),
                     vector.block_scales.subspan(first / kBlockSize, columns / kBlockSize), 1,
                     values);
    Narrow(FloatType::kF32,
           {reinterpret_cast<const uint8_t*>(values.data()), columns * sizeof(float)}, gain, quad);
  } else {
    const size_t size = SizeOf(vector.float_type);
    Narrow(vector.float_type, vector.values.subspan(first * size, columns * size), gain, quad);
  }
  std::fill(quad + columns * sizeof(uint16_t), quad + kQuadColumns * sizeof(uint16_t), 0);
}

}  // namespace

double StageVector(const VectorView& vector, uint32_t k, VectorFormat format, uint8_t* first_quad,
                   uint32_t count) {
  const int shift = vector.is_nvfp4() ? -std::ilogb(kDecodeLoss) : ChooseShift(vector);
  const Gain gain = {std::ldexp(1.0F, shift / 2), std::ldexp(1.0F, shift - shift / 2)};
  const size_t stride = size_t{count} * QuadBytes(format);
  if (format == VectorFormat::kNvfp4) PrefetchPacked(vector, k, first_quad, stride);
  uint8_t* quad = first_quad;
  for (size_t first = 0; first < k; first += kQuadColumns, quad += stride) {
    if (format == VectorFormat::kNvfp4) {
      StagePackedQuad(vector, first, quad);
    } else {
      StageHalfQuad(vector, first, k, gain, quad);
    }
  }
  return std::ldexp(kDecodeLoss * vector.scale, -shift);
}

}  // namespace gemvd::cuda
