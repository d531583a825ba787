#include <towpath/node/status/http_server.hpp>

#include <towpath/core/executor.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/os/thread.hpp>
#include <towpath/transports/net/spare_descriptor.hpp>
#include <towpath/transports/net/tcp_socket.hpp>

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>

#include <list>
#include <set>

namespace towpath::http {
namespace {

namespace asio = boost::asio;
namespace wire = boost::beast::http;
using boost::system::error_code;
using namespace std::chrono_literals;

constexpr std::size_t max_connections = 256;
constexpr auto longest_exchange = 10s;

// If a connection cannot even be refused, accepting fails at once, and the loop would spin.
constexpr auto accept_pause = 100ms;

/// One request and its response.
struct exchange {
  asio::ip::tcp::socket socket;
  asio::steady_timer deadline{socket.get_executor(), longest_exchange};
  boost::beast::flat_buffer buffer;
  wire::request<wire::empty_body> request;
  wire::response<wire::string_body> reply;

  void close() {
    error_code ignored;
    socket.close(ignored);
    deadline.cancel();
  }
};

class beast_server final : public server {
public:
  beast_server(unique_fd listener, route_table routes) : routes_(std::move(routes)) {
    const auto bound = local_address(listener.get());
    address_ = bound.to_string();
    acceptor_.assign(bound.host.find(':') == std::string::npos ? asio::ip::tcp::v4()
                                                               : asio::ip::tcp::v6(),
                     listener.release());
    acceptor_.non_blocking(true);
    accept();
    thread_ = start_thread("towpath-http", [this] { loop_.run(); });
  }

  beast_server(const beast_server&) = delete;
  beast_server& operator=(const beast_server&) = delete;

  ~beast_server() override {
    loop_.stop();
    finish_thread(thread_);
    open_.clear();
    handlers_ = nullptr;
  }

  const std::string& address() const override { return address_; }

private:
  void accept() {
    spare_descriptor::restock();
    acceptor_.async_accept([this](const error_code& failure, asio::ip::tcp::socket socket) {
      if (!failure)
        begin(std::move(socket));
      const bool pauses =
          failure && !spare_descriptor::refuse_next(acceptor_.native_handle(), failure.value());
      pause_.expires_after(pauses ? accept_pause : 0ms);
      pause_.async_wait([this](const error_code&) { accept(); });
    });
  }

  void begin(asio::ip::tcp::socket socket) {
    open_.remove_if([](const auto& each) { return !each->socket.is_open(); });
    if (open_.size() >= max_connections)
      open_.front()->close();
    const auto self = open_.emplace_back(std::make_shared<exchange>(exchange{std::move(socket)}));
    self->deadline.async_wait([self](const error_code&) { self->close(); });
    wire::async_read(self->socket, self->buffer, self->request,
                     [this, self](const error_code& failure, std::size_t) {
                       if (failure)
                         respond(self, {.status = 400, .body = "bad request\n"});
                       else
                         dispatch(self);
                     });
  }

  void dispatch(const std::shared_ptr<exchange>& self) {
    const std::string_view target{self->request.target().data(), self->request.target().size()};
    const auto found = routes_.find(target.substr(0, target.find('?')));
    if (self->request.method() != wire::verb::get && self->request.method() != wire::verb::head)
      return respond(self, {.status = 405, .body = "this port is read-only\n"});
    if (found == routes_.end())
      return respond(self, {.status = 404, .body = "not found\n"});
    if (!found->second.blocks)
      return respond(self, found->second.handler());
    // Requests for one path share an answer, so the work is bounded however many come.
    auto& waiting = waiting_[found->first];
    std::erase_if(waiting, [](const auto& each) { return each.expired(); });
    waiting.push_back(self);
    if (!in_hand_.insert(found->first).second)
      return;
    handlers_->post([this, found] {
      asio::post(loop_, [this, found, answer = found->second.handler()] {
        in_hand_.erase(found->first);
        for (const auto& each : std::exchange(waiting_[found->first], {}))
          if (const auto asker = each.lock())
            respond(asker, answer);
      });
    });
  }

  static void respond(const std::shared_ptr<exchange>& self, const response& answer) {
    auto& reply = self->reply;
    reply.result(answer.status);
    reply.keep_alive(false);
    reply.set(wire::field::content_type, answer.content_type);
    reply.set(wire::field::cache_control, "no-store");
    reply.set(wire::field::allow, "GET, HEAD");
    reply.set("X-Content-Type-Options", "nosniff");
    reply.content_length(answer.body.size());
    if (self->request.method() != wire::verb::head)
      reply.body() = answer.body;
    wire::async_write(self->socket, reply, [self](const error_code&, std::size_t) {
      self->reply = {};
      self->close();
    });
  }

  route_table routes_;
  std::string address_;
  asio::io_context loop_;
  asio::ip::tcp::acceptor acceptor_{loop_};
  asio::steady_timer pause_{loop_};
  spare_descriptor spare_;
  std::list<std::shared_ptr<exchange>> open_;
  std::map<std::string, std::vector<std::weak_ptr<exchange>>> waiting_;
  std::set<std::string> in_hand_;
  std::shared_ptr<executor> handlers_ = make_thread_executor(2);
  std::thread thread_;
};

} // namespace

result<std::unique_ptr<server>> server::start(const host_port& address, route_table routes) {
  TOWPATH_TRY(listener, tcp_listen(address));
  try {
    return std::unique_ptr<server>{
        std::make_unique<beast_server>(std::move(listener), std::move(routes))};
  } catch (const boost::system::system_error& problem) {
    return fail(errc::io, "cannot serve HTTP: {}", describe_errno(problem.code().value()));
  }
}

} // namespace towpath::http
