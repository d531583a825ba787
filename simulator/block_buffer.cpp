#include <towpath/simulator/block_buffer.hpp>

#include <algorithm>

namespace towpath::simulator {
namespace {

constexpr std::uint8_t poison_byte = 0xee;

} // namespace

block_buffer::block_buffer(kv_model model, kv_rank rank, kv_keys keys)
    : model_(std::move(model)), rank_(rank), keys_(std::move(keys)),
      bytes_(keys_.size() * model_.block_bytes() / rank.world_size) {}

kv_tensors block_buffer::tensors() {
  const auto page_stride = static_cast<std::int64_t>(model_.block_bytes() / rank_.world_size);
  auto* next = bytes_.data();
  const auto carve = [&](std::uint32_t heads, std::uint32_t size) {
    auto view = tensor_view::contiguous(
        next, dtype::u8,
        {static_cast<std::int64_t>(keys_.size()), heads, model_.block_tokens, size});
    view.strides[0] = page_stride;
    next += std::size_t{heads} * model_.block_tokens * size;
    return written_ ? simulated_gpus::on_gpu(view) : view;
  };
  std::vector<kv_layer> layers;
  for (const auto& layer : model_.layers) {
    const auto heads = layer.kv_heads / rank_.world_size;
    layers.push_back({carve(heads, layer.key_size), carve(heads, layer.value_size)});
  }
  return *kv_tensors::paged(std::move(layers));
}

std::vector<std::uint8_t> block_buffer::expected(std::size_t blocks) const {
  std::vector<std::uint8_t> bytes;
  for (const auto& key : keys_.blocks().first(blocks)) {
    // Counts through the whole block, so that ranks agree on every byte.
    std::size_t position = 0;
    for (const auto& layer : model_.layers) {
      for (const auto size : {layer.key_size, layer.value_size}) {
        const auto all_heads = std::size_t{layer.kv_heads} * model_.block_tokens * size;
        const auto share = all_heads / rank_.world_size;
        for (auto at = position + rank_.rank * share; at < position + (rank_.rank + 1) * share;
             ++at)
          bytes.push_back(
              static_cast<std::uint8_t>(key.bytes[at % key.bytes.size()] + at / key.bytes.size()));
        position += all_heads;
      }
    }
  }
  return bytes;
}

void block_buffer::fill() {
  std::ranges::copy(expected(keys_.size()), bytes_.begin());
}

bool block_buffer::has_blocks(std::size_t blocks) const {
  if (blocks > keys_.size())
    return false;
  const auto wanted = expected(blocks);
  return std::equal(wanted.begin(), wanted.end(), bytes_.begin());
}

gpu::access block_buffer::move_to(scenario_gpu& holder) {
  written_ = holder.write_late(bytes_);
  return written_->after;
}

void block_buffer::poison() {
  if (written_)
    static_cast<void>(written_->queue->drain());
  std::ranges::fill(bytes_, poison_byte);
}

bool block_buffer::is_poisoned() const {
  // All equal to the first, by one fast comparison.
  return bytes_.empty() ||
         (bytes_[0] == poison_byte && std::equal(bytes_.begin() + 1, bytes_.end(), bytes_.begin()));
}

} // namespace towpath::simulator
