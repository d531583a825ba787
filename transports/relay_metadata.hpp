#pragma once

#include <towpath/core/dtype.hpp>
#include <towpath/core/ids.hpp>

#include <string>
#include <vector>

namespace towpath {

struct tensor_description {
  dtype type = dtype::u8;
  std::vector<std::int64_t> shape;

  std::uint64_t bytes() const;

  bool operator==(const tensor_description&) const = default;
};

/// All that a receiver needs in order to get one put. It holds no memory address, and works only
/// together with the cluster's credentials.
struct relay_metadata {
  /// The sender's control port, and which run of it this is.
  std::string address;
  incarnation sender{};
  std::uint64_t put = 0;
  std::uint64_t secret = 0;
  std::vector<tensor_description> tensors;

  /// Of all the tensors together.
  std::uint64_t bytes() const;

  /// ASCII text with a version and a checksum, for any channel to the receiver.
  std::string serialize() const;
  static result<relay_metadata> parse(std::string_view text);
};

} // namespace towpath
