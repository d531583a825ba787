#pragma once

#include <towpath/core/setting.hpp>
#include <towpath/kv/storage_settings.hpp>

namespace towpath::kv {

/// A built-in tier's own flags and struct, which are short for an entry of a node's `tiers`.
template <class Settings>
struct short_form {
  std::vector<setting_of<Settings>> settings;
  /// Adds that entry, if the tier is on. It checks the settings even if the tier is off, since the
  /// rest of them may be missing by mistake.
  status (*expand)(const Settings& given, std::vector<tier_settings>& tiers);
  /// Optional. It makes up the settings that may still follow, so that the others can be checked.
  void (*assume_the_rest)(Settings& so_far) = nullptr;
};

} // namespace towpath::kv
