#pragma once

#include <towpath/core/result.hpp>
#include <towpath/transports/net/credentials.hpp>

#include <functional>

// A tenant is vLLM's salt, which is a secret. These keep it off the HTTP port.
namespace towpath {

using tenant_digest = std::function<std::string(std::string_view tenant)>;

/// The digests are keyed with the cluster's private key, so all members give the same, and nobody
/// else can test a guess against one.
result<tenant_digest> make_tenant_digest(const credentials& files);

/// These take a status document. The first lets an operator match the digests to the tenants.
std::string add_tenant_digests(const std::string& status, const tenant_digest& digest);
std::string hide_tenants(const std::string& status, const tenant_digest& digest);

} // namespace towpath
