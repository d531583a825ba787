#pragma once

#include <towpath/core/fail.hpp>
#include <towpath/experts/checkpoint/checkpoint.hpp>

#include <algorithm>
#include <cstdlib>

namespace towpath::detail::experts {

using files = std::map<std::string, std::string>;

inline file_opener opener_of(const files& all) {
  return [&all](const std::string& name) -> result<checkpoint_file> {
    const auto found = all.find(name);
    if (found == all.end())
      return fail(errc::not_found, "no such file");
    const auto bytes = std::as_bytes(std::span{found->second});
    return checkpoint_file{name, bytes.size(),
                           [bytes](std::uint64_t at, std::span<std::byte> into) {
                             if (at > bytes.size() || into.size() > bytes.size() - at)
                               return status{fail(errc::invalid_argument, "truncated")};
                             std::ranges::copy(bytes.subspan(at, into.size()), into.begin());
                             return status{};
                           }};
  };
}

inline bool loads(const files& all, std::optional<weight_format> quantised) {
  const auto opened = checkpoint::open(opener_of(all), quantised);
  return opened && (*opened)->load({(*opened)->config().layers.back(), 0});
}

/// The input's first byte picks one of the `valid` checkpoints, and its second a file, and whether
/// the rest edits that or replaces it. So the fuzzer gets deep from the start.
inline void load_edited(const std::vector<files>& valid, std::span<const std::uint8_t> data) {
  if (data.size() < 2) {
    if (!std::ranges::all_of(valid, [](const files& each) { return loads(each, {}); }))
      std::abort();
    return;
  }
  auto edited = valid[data[0] % valid.size()];
  auto& text = std::next(edited.begin(), data[1] % std::ssize(edited))->second;
  if (data[1] >= 192)
    text.assign(data.begin() + 2, data.end());
  else
    for (std::size_t at = 2; at + 3 <= data.size(); at += 3)
      text[(data[at] + data[at + 1] % 16 * 256) % text.size()] = static_cast<char>(data[at + 2]);
  loads(edited, data[0] >= 192 ? std::optional{weight_format::int4} : std::nullopt);
}

} // namespace towpath::detail::experts
