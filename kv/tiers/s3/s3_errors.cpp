#include <towpath/kv/tiers/s3/s3_errors.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/units.hpp>
#include <towpath/transports/net/curl.hpp>

#include <algorithm>

#include <pugixml.hpp>

namespace towpath::kv::s3 {

std::string error_field(const std::string& body, const char* name) {
  pugi::xml_document reply;
  reply.load_buffer(body.data(), body.size());
  // STS has one more element around it.
  const auto outer = reply.child("ErrorResponse");
  const std::string word = (outer ? outer : reply.root()).child("Error").child_value(name);
  const auto allowed = [](unsigned char each) { return std::isalnum(each) != 0 || each == '-'; };
  return word.size() <= 64 && std::ranges::all_of(word, allowed) ? word : "";
}

failure failure_of_transfer(int ended, const std::string& reason) {
  switch (ended) {
  case CURLE_PEER_FAILED_VERIFICATION:
    return {fail(errc::unauthenticated, "{}; AWS_CA_BUNDLE names other authorities", reason)};
  case CURLE_SSL_CACERT_BADFILE:
    return {fail(errc::invalid_argument, "{}; check AWS_CA_BUNDLE and the profile's ca_bundle",
                 reason)};
  case CURLE_OPERATION_TIMEDOUT:
    return {{errc::timeout, reason}, retry::patiently};
  case CURLE_SEND_ERROR:
  case CURLE_RECV_ERROR:
  case CURLE_GOT_NOTHING:
  case CURLE_PARTIAL_FILE:
    return {{errc::unreachable, reason}, retry::patiently};
  default:
    return {{errc::unreachable, reason}, retry::briefly};
  }
}

failure failure_of_reply(const refusal& reply, bool is_for_object) {
  const auto http = reply.status;
  const auto code = error_field(reply.body, "Code");
  const auto is_one_of = [&code](std::initializer_list<std::string_view> codes) {
    return std::ranges::count(codes, code) != 0;
  };
  const auto made = [&](errc kind, retry again, const std::string& hint = {}) {
    return failure{fail(kind, "{}{}{}{}{}", http, code.empty() ? "" : " ", code,
                        hint.empty() ? "" : "; ", hint),
                   again};
  };
  if (code == "RequestTimeTooSkewed") {
    const auto lead = reply.clock_lead.value_or(duration{});
    return made(
        errc::unauthenticated, retry::no,
        !reply.clock_lead
            ? "set this machine's clock"
            : fmt::format("this machine's clock is {} minutes {} the server's; set it right",
                          std::chrono::round<std::chrono::minutes>(abs(lead)).count(),
                          lead > duration{} ? "ahead of" : "behind"));
  }
  if (is_one_of({"PathStyleRequestNotAllowed", "PathStyleDomainForbidden",
                 "SecondLevelDomainForbidden", "InvalidPathAccess", "VirtualHostDomainRequired"}))
    return made(errc::invalid_argument, retry::no, "set s3_addressing_style to virtual");
  if (http == 404 && code != "NoSuchBucket" && is_for_object)
    return made(errc::not_found, retry::no);
  if (http == 404)
    return made(errc::invalid_argument, retry::no,
                code == "NoSuchKey"
                    ? "if the host's name has the bucket in it, give s3://BUCKET, the "
                      "s3_endpoint without it, and the s3_addressing_style virtual"
                    : "create the bucket first, or check s3_addressing_style");
  if (http == 507)
    return made(errc::out_of_memory, retry::no);
  if ((http >= 500 && http != 501) || http == 429 || http == 408 ||
      is_one_of({"SlowDown", "RequestTimeout", "OperationAborted", "ConditionalRequestConflict"}))
    return made(errc::io, retry::patiently);
  if (is_one_of({"ExpiredToken", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired",
                 "InvalidAccessKeyId", "SignatureDoesNotMatch"}))
    return made(errc::unauthenticated, retry::with_new_keys,
                "check the keys and their permissions");
  if (http == 401 || http == 403)
    return made(errc::unauthenticated, retry::briefly, "check the keys and their permissions");
  if (http == 407)
    return made(errc::unauthenticated, retry::no, "check http_proxy, https_proxy and no_proxy");
  if (http < 400 || code == "AuthorizationHeaderMalformed")
    return made(errc::invalid_argument, retry::no,
                reply.region.empty() ? "check the region"
                                     : "check the endpoint; the bucket is in " + reply.region);
  return made(errc::invalid_argument, retry::no);
}

} // namespace towpath::kv::s3
