#include "kernels/backend.h"

#include <algorithm>
#include <numeric>
#include <ranges>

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
  order.resize(batch.size());
  if (batch.empty()) return {};

  // A counting sort by matrix. For the 512 slots of 64 tokens it takes 3 us, and std::sort 38.
  const auto [least, most] = std::ranges::minmax(batch | std::views::transform(&Product::matrix));
  std::vector<uint32_t> places(most - least + 1);
  for (const Product& product : batch) ++places[product.matrix - least];
  std::exclusive_scan(places.begin(), places.end(), places.begin(), 0U);
  for (uint32_t i = 0; i < batch.size(); ++i) order[places[batch[i].matrix - least]++] = i;

  const auto weight_of = [batch](uint32_t index) { return batch[index].weight; };
  if (!std::ranges::is_sorted(order, {}, weight_of)) std::ranges::stable_sort(order, {}, weight_of);

  std::vector<std::span<const uint32_t>> groups;
  for (auto first = order.cbegin(); first != order.cend();) {
    const auto last = std::find_if(first, order.cend(), [&](uint32_t index) {
      return weight_of(index) != weight_of(*first) || batch[index].matrix != batch[*first].matrix;
    });
    groups.emplace_back(first, last);
    first = last;
  }
  return groups;
}

}  // namespace gemvd
