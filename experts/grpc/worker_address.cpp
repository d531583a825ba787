#include <towpath/experts/grpc/worker_address.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/experts/grpc/channel.hpp>
#include <towpath/experts/host/loader.hpp>
#include <towpath/experts/weights/floats.hpp>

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

} // namespace

result<worker_address> worker_address::parse(std::string_view text) {
  text.remove_prefix(grpc_scheme.size());
  const auto mark = text.find('?');
  TOWPATH_TRY(place, parse_address(text.substr(0, mark)));
  worker_address made{place};
  std::string type_name;
  const std::map<std::string, std::string*> values{{"model", &made.model},
                                                   {"layers", &made.selection.layers},
                                                   {"ids", &made.selection.ids},
                                                   {"dtype", &type_name},
                                                   {"numerics", &made.numerics}};
  if (mark != std::string_view::npos)
    for (const auto& pair : split(text.substr(mark + 1), '&')) {
      const auto equals = pair.find('=');
      const auto value = values.find(pair.substr(0, equals));
      if (value == values.end() || equals >= pair.size() - 1 || !value->second->empty())
        return fail(errc::invalid_argument,
                    "{} is not KEY=VALUE, once each for model, layers, ids, dtype or numerics",
                    quote(pair));
      *value->second = pair.substr(equals + 1);
    }
  TOWPATH_CHECK(check_settings({.selection = made.selection}));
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
