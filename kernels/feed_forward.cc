#include "kernels/feed_forward.h"

namespace gemvd {
namespace {

// It fills the product in where it lies, which takes a third of the time of copying a new one.
Product& AddFloatProduct(const ResidentWeight& weight, uint32_t matrix, float* results,
                         std::vector<Product>& products) {
  static constexpr Product kBlank{.c_type = FloatType::kF32};
  Product& product = products.emplace_back(kBlank);
  product.weight = &weight;
  product.matrix = matrix;
  product.c = {reinterpret_cast<uint8_t*>(results), weight.shape().m * sizeof(float)};
  return product;
}

}  // namespace

uint64_t RoutedToken::values() const {
  uint64_t total = 0;
  for (const ExpertSlot& slot : slots) total += slot.block->values();
  return total;
}

void AddUpProducts(const ExpertSlot& slot, const VectorView& x, float* sums,
                   std::vector<Product>& products) {
  for (const ResidentWeight* weight : {slot.block->gate, slot.block->up}) {
    if (weight == nullptr) continue;
    VectorView& vector = AddFloatProduct(*weight, slot.expert, sums, products).vector;
    vector = x;
    vector.scale = slot.input_weight();
    sums += weight->shape().m;
  }
}

void AddDownProduct(const ExpertSlot& slot, const float* hidden, float* results,
                    std::vector<Product>& products) {
  const Bytes values(reinterpret_cast<const uint8_t*>(hidden),
                     slot.block->hidden_size() * sizeof(float));
  AddFloatProduct(*slot.block->down, slot.expert, results, products).vector.values = values;
}

}  // namespace gemvd
