#pragma once

#include <towpath/transports/transport.hpp>

// CUDA leaves it undefined what happens if memory is freed while another process has it open, and
// opening it costs more than most copies. So a sender lends an allocation: the receiver may keep it
// open until the sender recalls the loan, and the sender keeps it allocated until the receiver has
// answered, or has gone. docs/formats.md describes the notices.
namespace towpath::cuda {

/// Counts up from 1 on each channel. A sender of the first release lends nothing, and says 0.
using loan_number = std::uint64_t;

enum class verb : std::uint8_t {
  /// A receiver's first frame. It says that it answers recalls.
  hello = 1,
  recall = 2,
  returned = 3,
};

struct notice {
  verb wanted{};
  loan_number loan = 0;
};

/// A channel that has closed ends its loans by itself, so failures are ignored.
void tell(transport& channels, channel_id channel, notice content);

bool is_notice(const frame& received);
result<notice> decode_notice(const frame& received);

} // namespace towpath::cuda
