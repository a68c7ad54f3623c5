#include "kernels/backend.h"

#include <algorithm>
#include <numeric>

namespace gemvd {
namespace {

// A stable sort by keys below `key_count`. For the 512 slots of 64 tokens, it takes a tenth of the
// time of std::sort.
template <typename KeyOf>
void CountingSort(std::vector<uint32_t>& indices, size_t key_count, KeyOf key_of) {
  if (key_count == 1) return;
  std::vector<uint32_t> places(key_count);
  for (const uint32_t index : indices) ++places[key_of(index)];
  std::exclusive_scan(places.begin(), places.end(), places.begin(), 0U);
  for (const uint32_t index : std::vector(indices)) indices[places[key_of(index)]++] = index;
}

}  // namespace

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
  std::iota(order.begin(), order.end(), 0);

  const auto [least, most] = std::ranges::minmax_element(batch, {}, &Product::matrix);
  CountingSort(order, most->matrix - least->matrix + 1,
               [batch, first = least->matrix](uint32_t i) { return batch[i].matrix - first; });

  std::vector<const ResidentWeight*> weights;
  for (const Product& product : batch) {
    const auto place = std::ranges::lower_bound(weights, product.weight);
    if (place == weights.end() || *place != product.weight) weights.insert(place, product.weight);
  }
  const auto weight_of = [batch](uint32_t index) { return batch[index].weight; };
  CountingSort(order, weights.size(), [&](uint32_t i) {
    return std::ranges::lower_bound(weights, weight_of(i)) - weights.begin();
  });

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
