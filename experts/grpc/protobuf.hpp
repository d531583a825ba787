#pragma once

#include <towpath/core/fail.hpp>

#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>

namespace towpath::detail::experts::kit {

inline constexpr auto delimited = protozero::pbf_wire_type::length_delimited;

/// Calls `visit` with a reader at each field, whose value it must read or skip.
template <class Visit>
status read_fields(std::string_view message, Visit visit) {
  if (message.empty())
    return {};
  try {
    for (protozero::pbf_reader field{message.data(), message.size()}; field.next();)
      TOWPATH_CHECK(visit(field));
  } catch (const protozero::exception& problem) {
    return fail(errc::protocol, "the message is not valid protobuf: {}", problem.what());
  }
  return {};
}

inline std::string_view read_bytes(protozero::pbf_reader& field) {
  const auto value = field.get_view();
  return {value.data(), value.size()};
}

/// Starts a field whose `bytes` the caller appends, since the library's writer would copy them in.
inline void start_bytes(std::string& message, protozero::pbf_tag_type field, std::size_t bytes) {
  protozero::add_varint_to_buffer(&message, protozero::tag_and_type(field, delimited));
  protozero::add_varint_to_buffer(&message, bytes);
}

} // namespace towpath::detail::experts::kit
