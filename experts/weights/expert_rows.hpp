#pragma once

#include <towpath/experts/weights/expert.hpp>

namespace towpath::detail::experts {

enum class projection { gate, up, down };

/// Where the gate and up matrices would each end in half a band, and have one format, the up matrix
/// has both halves: first the gates, and then the ups.
inline bool is_shared_band(const expert& weights, std::size_t band) {
  return weights.gate.gated && band >= weights.gate_proj.bands;
}

struct row_place {
  const packed_matrix& matrix;
  std::size_t output;
};

inline row_place place_of(const expert& weights, projection kind, std::size_t row) {
  if (kind == projection::down)
    return {weights.down_proj, row};
  if (is_shared_band(weights, row / band_outputs))
    return {weights.up_proj, row + (kind == projection::up ? band_outputs / 2 : 0)};
  return {kind == projection::up ? weights.up_proj : weights.gate_proj, row};
}

} // namespace towpath::detail::experts
