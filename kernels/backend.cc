#include "kernels/backend.h"

#include <algorithm>
#include <numeric>
#include <tuple>

namespace gemvd {

RowReader ReadRowsFrom(Bytes codes, Bytes scales) {
  return [codes, scales](MutableBytes next_codes, MutableBytes next_scales) mutable {
    if (next_codes.size() > codes.size() || next_scales.size() > scales.size()) {
      return absl::InvalidArgumentError("the weight has fewer rows than its shape");
    }
    CopyBytes(codes.first(next_codes.size()), next_codes.data());
    CopyBytes(scales.first(next_scales.size()), next_scales.data());
    codes = codes.subspan(next_codes.size());
    scales = scales.subspan(next_scales.size());
    return absl::OkStatus();
  };
}

std::vector<std::span<const uint32_t>> GroupByMatrix(std::span<const Product> batch,
                                                     std::vector<uint32_t>& order) {
  const auto matrix_of = [batch](uint32_t index) {
    return std::tuple(reinterpret_cast<uintptr_t>(batch[index].weight), batch[index].matrix);
  };
  order.resize(batch.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](uint32_t index) { return std::pair(matrix_of(index), index); });

  std::vector<std::span<const uint32_t>> groups;
  for (auto first = order.cbegin(); first != order.cend();) {
    const auto last =
        std::ranges::upper_bound(first, order.cend(), matrix_of(*first), {}, matrix_of);
    groups.emplace_back(first, last);
    first = last;
  }
  return groups;
}

}  // namespace gemvd
