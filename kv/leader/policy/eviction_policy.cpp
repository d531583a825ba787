#include <towpath/kv/leader/policy/eviction_policy.hpp>

#include <towpath/core/fail.hpp>

namespace towpath::kv {

result<std::unique_ptr<eviction_policy>> make_policy(const std::string& name) {
  TOWPATH_TRY(make, backend_registry::global().implementation<policy_factory>(
                        {"policy", "evict"}, backend_choice::current_or("policy", name)));
  return make();
}

} // namespace towpath::kv
