#pragma once

#include <towpath/core/result.hpp>
#include <towpath/core/time.hpp>

#include <optional>
#include <string>

namespace towpath::kv::s3 {

/// Whether a failed request is worth sending again.
enum class retry {
  no,
  /// A few times at once. A server that is plainly away is then left to the tier's own probes.
  briefly,
  /// For many seconds, since the server is there but busy.
  patiently,
  /// With other keys if there are any. It is patient only if keys have worked before, because
  /// during a rotation the server and the source of the keys disagree for a while.
  with_new_keys,
};

struct failure {
  error cause;
  retry again = retry::no;
};

/// What a server said with a status of 300 or more.
struct refusal {
  long status = 0;
  std::string body;
  /// The bucket's, if the server named it.
  std::string region;
  /// How far our clock is ahead of the server's, if it sent its time.
  std::optional<duration> clock_lead;
};

/// A one-word field of an XML error, such as its "Code". The rest of such a reply can repeat the
/// keys' id and what was signed.
std::string error_field(const std::string& body, const char* name);

/// `ended` is libcurl's code.
failure failure_of_transfer(int ended, const std::string& reason);

/// The message is the status, the server's code and the way out.
failure failure_of_reply(const refusal& reply, bool is_for_object);

} // namespace towpath::kv::s3
