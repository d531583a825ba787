#include <towpath/experts/grpc/worker_address.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/experts/grpc/channel.hpp>
#include <towpath/experts/host/loader.hpp>
#include <towpath/experts/limits.hpp>
#include <towpath/experts/weights/floats.hpp>

#include <charconv>

namespace towpath::detail::experts {
namespace {

result<std::optional<dtype>> parse_type(const std::string& name) {
  if (name == "any")
    return std::optional<dtype>{};
  if (const auto type = parse_dtype(name); type && is_plain_float(*type))
    return std::optional{*type};
  return fail(errc::invalid_argument, "the dtype {} is not bfloat16, float16, float32 or any",
              quote(name));
}

/// An empty text leaves the default.
template <class Number>
status parse_number(std::string_view key, std::string_view text, Number& into,
                    Number most = std::numeric_limits<Number>::max()) {
  if (text.empty())
    return {};
  const auto [end, failure] = std::from_chars(text.begin(), text.end(), into);
  if (failure != std::errc{} || end != text.end() || into == 0 || into > most)
    return fail(errc::invalid_argument, "{} is {}, and must be from 1 to {}", key, quote(text),
                most);
  return {};
}

/// The keys that choose a protocol, and those that only the second one has.
struct protocol_keys {
  result<std::optional<kit::execute_settings>> parse(bool names_model) const {
    if (protocol.empty() || protocol == "v1") {
      if (!(instance + top_k + max_tokens).empty())
        return fail(errc::invalid_argument, "instance, top_k and max_tokens need protocol=v2");
      return std::optional<kit::execute_settings>{};
    }
    if (protocol != "v2")
      return fail(errc::invalid_argument, "the protocol {} is not v1 or v2", quote(protocol));
    if (names_model)
      return fail(errc::invalid_argument,
                  "protocol=v2 names no model; give its number as instance");
    kit::execute_settings made;
    TOWPATH_CHECK(parse_number("instance", instance, made.instance));
    TOWPATH_CHECK(parse_number("top_k", top_k, made.top_k, max_top_k));
    TOWPATH_CHECK(parse_number("max_tokens", max_tokens, made.max_tokens));
    return std::optional{made};
  }

  std::string protocol;
  std::string instance;
  std::string top_k;
  std::string max_tokens;
};

} // namespace

result<worker_address> worker_address::parse(std::string_view text) {
  text.remove_prefix(grpc_scheme.size());
  const auto mark = text.find('?');
  TOWPATH_TRY(place, parse_address(text.substr(0, mark)));
  worker_address made{place};
  std::string type_name;
  protocol_keys keys;
  const std::map<std::string, std::string*> values{
      {"model", &made.model},          {"layers", &made.selection.layers},
      {"ids", &made.selection.ids},    {"dtype", &type_name},
      {"numerics", &made.numerics},    {"protocol", &keys.protocol},
      {"instance", &keys.instance},    {"top_k", &keys.top_k},
      {"max_tokens", &keys.max_tokens}};
  if (mark != std::string_view::npos)
    for (const auto& pair : split(text.substr(mark + 1), '&')) {
      const auto equals = pair.find('=');
      const auto value = values.find(pair.substr(0, equals));
      if (value == values.end() || equals >= pair.size() - 1 || !value->second->empty())
        return fail(errc::invalid_argument,
                    "{} is not KEY=VALUE, once each for model, layers, ids, dtype, numerics, "
                    "protocol, instance, top_k or max_tokens",
                    quote(pair));
      *value->second = pair.substr(equals + 1);
    }
  TOWPATH_CHECK(check_settings({.selection = made.selection}));
  TOWPATH_TRY(execute, keys.parse(!made.model.empty()));
  made.execute = execute;
  if (!type_name.empty()) {
    TOWPATH_TRY(type, parse_type(type_name));
    made.only_type = type;
  }
  if (made.numerics.empty())
    made.numerics = "grpc/" + place.to_string();
  if (made.only_type)
    made.numerics += fmt::format("/{}", to_string(*made.only_type));
  return made;
}

} // namespace towpath::detail::experts
