#include <towpath/node/status/routes.hpp>

#include <towpath/node/status/metrics.hpp>

namespace towpath::http {
namespace {

constexpr std::string_view page =
#include <page.inc>
    ;

response unavailable(std::string_view reason) {
  return {.status = 503, .body = std::string{reason} + '\n'};
}

} // namespace

route_table node_routes(const std::shared_ptr<const life_cycle>& life,
                        const std::function<result<std::string>(control::scope)>& ask) {
  const auto readiness = [life] {
    return life->current() == life_cycle::stage::ready ? response{.body = "ready\n"}
                                                       : unavailable(life->name());
  };
  const auto status = [ask] {
    const auto body = ask(control::scope::cluster);
    return body ? response{200, "application/json", *body} : unavailable(body.error().message);
  };
  const auto metrics = [ask] {
    const auto body = ask(control::scope::node);
    return body ? response{200, "text/plain; version=0.0.4; charset=utf-8", metrics_of(*body)}
                : unavailable(body.error().message);
  };
  return {{"/", {[] {
             return response{200, "text/html; charset=utf-8", std::string{page}};
           }}},
          {"/livez", {[] { return response{.body = "alive\n"}; }}},
          {"/readyz", {readiness}},
          {"/status.json", {status, true}},
          {"/metrics", {metrics, true}}};
}

} // namespace towpath::http
