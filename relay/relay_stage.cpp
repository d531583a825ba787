#include <towpath/relay/relay_stage.hpp>

#include <towpath/actors/service_actor.hpp>
#include <towpath/actors/supervisor.hpp>
#include <towpath/control/control_client.hpp>
#include <towpath/control/control_endpoint.hpp>
#include <towpath/control/control_port.hpp>
#include <towpath/control/control_system.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/core/random.hpp>
#include <towpath/core/text.hpp>
#include <towpath/relay/relay_actor.hpp>

#include <caf/event_based_actor.hpp>
#include <caf/scoped_actor.hpp>

#include <future>

namespace towpath {
namespace {

using namespace detail::relay;

// Threads start on demand. A pull or a connect blocks on its peer, so a stuck one takes one of
// each.
constexpr unsigned pull_threads = 16;
constexpr unsigned connect_threads = 16;
constexpr unsigned copy_threads = 2;
// A put that waits for its caller's stream takes one.
constexpr unsigned copy_threads_with_gpu = 16;

result<std::uint64_t> pool_bytes(const relay_options& options) {
  const auto bytes = options.credits * options.slot_size_mb * mib;
  if (!(bytes >= 1 && bytes < 0x1p53))
    return fail(errc::invalid_argument,
                "credits ({}) and slot_size_mb ({}) must both be positive, and finite",
                options.credits, options.slot_size_mb);
  return round_up(static_cast<std::uint64_t>(bytes), pool_alignment);
}

result<host_port> advertised(const relay_options& options, const host_port& bound) {
  if (options.advertise.empty() && bound.is_wildcard())
    return fail(errc::invalid_argument, "a relay that listens on all interfaces needs `advertise`");
  return options.advertise.empty() ? bound : parse_advertised(options.advertise, bound.port);
}

class running_stage final : public relay_stage {
public:
  ~running_stage() override {
    port_ = nullptr;
    endpoint_ = nullptr;
    if (supervisor_) {

      const caf::scoped_actor self{system_->get()};
      caf::anon_send_exit(supervisor_, caf::exit_reason::user_shutdown);
      self->wait_for(supervisor_);
    }
    mailbox_->close();
    copier_ = nullptr;
    connector_ = nullptr;
  }

  status start(const relay_options& options, const std::vector<path_choice>& choices) {
    TOWPATH_TRY(size, pool_bytes(options));
    std::shared_ptr<gpu::port> own_gpu;
    if (options.device.kind != device_kind::cpu) {
      TOWPATH_TRY(opened, gpu::open(options.device));
      own_gpu = opened;
    }
    copier_ = make_thread_executor(own_gpu ? copy_threads_with_gpu : copy_threads);
    TOWPATH_TRY(listen, parse_address(options.listen));
    TOWPATH_TRY(files, credentials::locate(options.credentials));
    TOWPATH_CHECK(files.create_if_missing());
    TOWPATH_TRY(context, tls_context::load(files));
    TOWPATH_TRY(port, control_port::open(listen, context));
    TOWPATH_TRY(address, advertised(options, port->address()));
    TOWPATH_TRY(memory, arena::create(size, 1, new_incarnation()));
    identity_ = {address.to_string(), memory->id()};
    TOWPATH_CHECK(make_carriers(choices, {.listen = true,
                                          .exported = memory,
                                          .socket_path = options.socket,
                                          .read_peer_memory = options.read_peer_memory,
                                          .listen_host = port->address().host,
                                          .advertise_host = address.host,
                                          .credentials = context,
                                          .require_tls = options.tls,
                                          .rdma_device = options.rdma_device,
                                          .rdma_port = options.rdma_port,
                                          .rdma_gid_index = options.rdma_gid_index,
                                          .gpu = own_gpu,
                                          .settings = options.extra}));
    spawn_actors(memory, options.rank, {files.folder, context});
    port_ = std::move(port);
    port_->serve(
        [this](secure_connection connection) { endpoint_->accept(std::move(connection)); });
    return {};
  }

  const relay_metadata& identity() const override { return identity_; }
  const std::vector<std::string>& paths() const override { return names_; }
  const std::vector<std::string>& paths_left_out() const override { return left_out_; }

  void post(order next) override {
    std::visit([this](auto& each) { mailbox_->post(std::move(each)); }, next);
  }

  relay_report report(const relay_metadata& about) override {
    auto promise = std::make_shared<std::promise<relay_report>>();
    auto answer = promise->get_future();
    mailbox_->post(report_order{about, [promise = std::move(promise)](const relay_report& made) {
                                  promise->set_value(made);
                                }});
    try {
      return answer.get();
    } catch (const std::future_error&) {
      return {};
    }
  }

  void poll_briefly(const std::function<bool()>& done) override {
    carriers_.front()->poll_briefly(done);
  }

private:
  status make_carriers(const std::vector<path_choice>& choices, const transport_config& config) {
    for (const auto& [name, required, make] : choices) {
      auto carrier = make ? make(config) : make_transport(name, config);
      if (!carrier && required)
        return carrier.error();
      if (carrier) {
        names_.push_back(name);
        carriers_.push_back(std::move(*carrier));
      } else {
        left_out_.push_back(about(name, carrier.error()).message);
      }
    }
    if (carriers_.empty())
      return fail(errc::no_capable_backend, "no transport can start ({})", join(left_out_, "; "));
    return {};
  }

  void spawn_actors(const std::shared_ptr<arena>& memory, std::uint32_t rank,
                    const control_options& keys) {
    auto& system = system_->get();
    relay_environment environment{.memory = memory,
                                  .rank = rank,
                                  .mailbox = mailbox_,
                                  .copier = copier_,
                                  .connector = connector_};
    environment.attach =
        [client = make_control_client(keys)](const relay_metadata& sender, const std::string& path,
                                             duration timeout) -> result<channel_ticket> {
      return client->ask(sender.address,
                         control::attach{control::service::relay, sender.sender, path}, timeout);
    };
    std::map<std::string, transport_actor> offered;
    std::vector<supervised> children;
    for (std::size_t index = 0; index < names_.size(); ++index) {
      const auto io = spawn_io_actor(system, carriers_[index], make_thread_executor(pull_threads),
                                     event_delivery::inline_on_poller);
      environment.paths.push_back({names_[index], carriers_[index], io});
      offered.emplace(names_[index], io);
      children.push_back({names_[index] + " I/O actor", caf::actor_cast<caf::actor>(io)});
    }
    const auto relay = spawn_relay(system, std::move(environment));
    const auto give_ticket = [self = memory->id(), relay, offered,
                              &system](const control::call& asked) {
      const auto* wanted = std::get_if<control::attach>(&asked.content);
      if (wanted == nullptr || wanted->wanted != control::service::relay)
        return asked.respond(
            fail(errc::not_implemented, "what listens there is a relay, and no node"));
      if (wanted->expected != self)
        return asked.respond(
            fail(errc::stale_handle, "the metadata is from an earlier run of the sender"));
      const auto path = offered.find(wanted->transport);
      if (path == offered.end())
        return asked.respond(fail(errc::no_capable_backend, "it does not offer the transport {}",
                                  quote(wanted->transport)));
      system.spawn(
          [io = path->second, relay, done = asked.respond](caf::event_based_actor* helper) {
            helper->request(io, caf::infinite, msg::invite{relay})
                .then([done](const msg::invited& made) { done(made.ticket); });
          });
    };
    endpoint_ = std::make_unique<control_endpoint>(control::handler{give_ticket});
    children.push_back({"relay actor", caf::actor_cast<caf::actor>(relay)});
    supervisor_ = spawn_supervisor(system, std::move(children), {});
  }

  std::shared_ptr<control_system> system_ = control_system::shared();
  std::unique_ptr<control_endpoint> endpoint_;
  relay_metadata identity_;
  std::vector<std::string> names_;
  std::vector<std::string> left_out_;
  std::vector<std::shared_ptr<transport>> carriers_;
  std::shared_ptr<relay_mailbox> mailbox_ =
      std::make_shared<relay_mailbox>(event_delivery::inline_on_poller);
  std::shared_ptr<executor> copier_;
  std::shared_ptr<executor> connector_ = make_thread_executor(connect_threads);
  caf::actor supervisor_;
  std::unique_ptr<control_port> port_;
};

} // namespace

result<std::unique_ptr<relay_stage>> relay_stage::start(const relay_options& options,
                                                        const std::vector<path_choice>& choices) {
  const leaves_no_hold scope;
  auto made = std::make_unique<running_stage>();
  TOWPATH_CHECK(made->start(options, choices));
  return std::unique_ptr<relay_stage>{std::move(made)};
}

} // namespace towpath
