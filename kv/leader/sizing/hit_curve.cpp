#include <towpath/kv/leader/sizing/hit_curve.hpp>

namespace towpath::kv {

hit_curve::hit_curve(const eviction_policy&) {}
void hit_curve::set_capacity(std::uint64_t) {}
void hit_curve::on_lookup(std::span<const block_key>, bool) {}
void hit_curve::on_use(const block_use&) {}
void hit_curve::on_stop(std::span<const block_key>, stop_reason) {}

std::array<double, 6> hit_curve::hit_rates(double actual) const {
  return {actual, actual, actual, actual, actual, actual};
}

} // namespace towpath::kv
