#include <towpath/control/client_environment.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/transports/net/address.hpp>
#include <towpath/transports/transport.hpp>

namespace towpath {

std::vector<std::string> usable_transports(bool encrypted) {
  const auto& registry = backend_registry::global();
  auto names = registry.names("transport", "transfer");
  std::erase_if(names, [&](const std::string& name) {
    return (encrypted && name == "rdma") || !registry.validate(name, {"transport", "transfer"});
  });
  return names;
}

void note_unusable_cards(const rdma_settings& wanted) {
  if (wanted.device.empty())
    return;
  if (const auto usable = backend_registry::global().validate("rdma", {"transport", "transfer"});
      !usable)
    note_warning(
        "transport_left_out", "rdma",
        fmt::format("rdma_device is {}, but {}", quote(wanted.device), usable.error().message));
}

result<client_environment> client_environment::create(const std::string& credentials,
                                                      const std::string& require, bool tls,
                                                      const rdma_settings& rdma,
                                                      std::shared_ptr<control_endpoint> local) {
  TOWPATH_CHECK(rdma.validate());
  note_unusable_cards(rdma);
  const auto choice = backend_choice::current_or("transport", require);
  TOWPATH_CHECK(backend_registry::global().select({"transport", "transfer"}, choice));
  auto transports = usable_transports(tls);
  if (transports.empty())
    return fail(errc::no_capable_backend, "no transport that is enabled can encrypt");
  const auto make = [credentials, rdma,
                     tls](const std::string& name) -> result<std::shared_ptr<transport>> {
    transport_config config{.require_tls = tls, .rdma = rdma};
    if (name != "shm") {
      TOWPATH_TRY(files, credentials::locate(credentials));
      TOWPATH_TRY(context, tls_context::load(files));
      config.credentials = context;
    }
    return towpath::make_transport(name, config);
  };
  const bool has_local_node = local != nullptr;
  return client_environment{steady_clock::now,
                            make_control_client({credentials, {}, std::move(local)}),
                            make,
                            make_thread_executor,
                            std::move(transports),
                            choice.name_for("transport"),
                            has_local_node};
}

status client_environment::check_address(const std::string& address) const {
  return has_local_node && address == control_client::local_address
             ? status{}
             : towpath::check_address(address);
}

} // namespace towpath
