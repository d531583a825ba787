#pragma once

#include <towpath/kv/kv_keys.hpp>
#include <towpath/kv/kv_tensors.hpp>
#include <towpath/simulator/scenario_gpu.hpp>

namespace towpath::simulator {

/// One rank's tensors for one request, for a model of bytes. It knows what each block should hold.
class block_buffer {
public:
  block_buffer(kv_model model, kv_rank rank, kv_keys keys);

  kv_tensors tensors();

  void fill();

  /// From here on its tensors are on the GPU, where what it holds now has yet to be written.
  gpu::access move_to(scenario_gpu& holder);

  /// Whether the first `blocks` are as `fill` would leave them.
  bool has_blocks(std::size_t blocks) const;

  /// Stands for the caller's next use of its memory.
  void poison();
  bool is_poisoned() const;

private:
  std::vector<std::uint8_t> expected(std::size_t blocks) const;

  kv_model model_;
  kv_rank rank_;
  kv_keys keys_;
  /// [block][layer][keys, values][head][token][size]
  std::vector<std::uint8_t> bytes_;
  std::shared_ptr<scenario_gpu::late_write> written_;
};

} // namespace towpath::simulator
