#include <towpath/core/backend_constraints.hpp>

#include <towpath/core/text.hpp>

#include <fmt/core.h>

#include <algorithm>

namespace towpath {
namespace {

template <class Value>
std::optional<std::string> outside(Value value, const std::vector<Value>& allowed) {
  if (allowed.empty() || std::ranges::find(allowed, value) != allowed.end())
    return std::nullopt;
  std::vector<std::string> names;
  names.reserve(allowed.size());
  for (const auto each : allowed)
    names.emplace_back(to_string(each));
  return fmt::format("is {}, not {}", to_string(value), join(names, " or "));
}

std::optional<std::string> breach(const dimension_rule& rule, const tensor_view& tensor) {
  const auto rank = static_cast<int>(tensor.shape.size());
  const auto axis = rule.axis < 0 ? rule.axis + rank : rule.axis;
  if (axis < 0 || axis >= rank)
    return fmt::format("has no axis {}", rule.axis);
  const auto size = tensor.shape[axis];
  if (size < rule.least)
    return fmt::format("has size {} on axis {}, less than {}", size, axis, rule.least);
  if (size > rule.most)
    return fmt::format("has size {} on axis {}, more than {}", size, axis, rule.most);
  if (rule.multiple_of > 1 && size % rule.multiple_of != 0)
    return fmt::format("has size {} on axis {}, not a multiple of {}", size, axis,
                       rule.multiple_of);
  return std::nullopt;
}

std::optional<std::string> breach(const tensor_constraints& wanted, const tensor_view& tensor) {
  if (auto reason = outside(tensor.type, wanted.dtypes))
    return reason;
  if (auto reason = outside(tensor.device.kind, wanted.devices))
    return reason;
  if (wanted.rank && *wanted.rank != tensor.shape.size())
    return fmt::format("has {} dimensions, not {}", tensor.shape.size(), *wanted.rank);
  for (const auto& rule : wanted.dimensions)
    if (auto reason = breach(rule, tensor))
      return reason;
  return std::nullopt;
}

} // namespace

std::optional<std::string> backend_constraints::machine_objection() const {
  for (const auto feature : cpu_features)
    if (!cpu_has(feature))
      return fmt::format("this CPU lacks {}", to_string(feature));
  return probe ? probe() : std::nullopt;
}

std::optional<std::string> backend_constraints::objection(const backend_call& call) const {
  if (auto reason = machine_objection())
    return reason;
  if (call.compute_capability < least_compute_capability)
    return fmt::format("needs compute capability {:.1f}, found {}", least_compute_capability / 10.0,
                       call.compute_capability == 0
                           ? "no GPU"
                           : fmt::format("{:.1f}", call.compute_capability / 10.0));
  for (const auto& [name, wanted] : tensors)
    if (const auto tensor = call.tensors.find(name); tensor != call.tensors.end())
      if (const auto reason = breach(wanted, tensor->second))
        return fmt::format("{} {}", name, *reason);
  return rule ? rule(call) : std::nullopt;
}

} // namespace towpath
