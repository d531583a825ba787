#pragma once

#include <towpath/experts/protocol.hpp>

#include <functional>

namespace towpath::detail::experts {

/// What a host of the checkpoint at `location` would announce, so that an engine can compare its
/// hosts with it. The model's name is `location`.
///
/// The model's fingerprint has a few values of every expert. An expert's own needs all of its
/// values, so the result has only as many experts as fit `max_bytes`, spread evenly, and at least
/// one, and those of `also`. `not_implemented` means that the weights cannot be read, so that
/// nothing can be known.
result<catalogue> digest_checkpoint(const std::string& location, std::string_view config_changes,
                                    std::uint64_t max_bytes, std::span<const expert_id> also,
                                    const std::function<bool()>& interrupted);

} // namespace towpath::detail::experts
