#include <towpath/transports/net/tls.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/transports/net/openssl.hpp>
#include <towpath/transports/net/waiter.hpp>

#include <openssl/ssl.h>

#include <sys/socket.h>

namespace towpath {
namespace {

int socket_of(BIO* sink) {
  return static_cast<int>(reinterpret_cast<std::intptr_t>(BIO_get_data(sink)));
}

/// OpenSSL's own socket writer raises SIGPIPE, which would end a program that only uses a client.
const BIO_METHOD* quiet_socket_writer() {
  static const auto* const method = [] {
    auto* made = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "towpath socket");
    BIO_meth_set_write(made, [](BIO* sink, const char* data, int size) {
      const auto sent = ::send(socket_of(sink), data, size, MSG_NOSIGNAL);
      BIO_clear_retry_flags(sink);
      if (sent < 0 && (errno == EAGAIN || errno == EINTR))
        BIO_set_retry_write(sink);
      return static_cast<int>(sent);
    });
    BIO_meth_set_ctrl(
        made, [](BIO*, int command, long, void*) { return command == BIO_CTRL_FLUSH ? 1L : 0L; });
    return made;
  }();
  return method;
}

bool is_about_certificates(int reason) {
  switch (reason) {
  case SSL_R_CERTIFICATE_VERIFY_FAILED:
  case SSL_R_PEER_DID_NOT_RETURN_A_CERTIFICATE:
  case SSL_R_TLSV1_ALERT_UNKNOWN_CA:
  case SSL_R_SSLV3_ALERT_BAD_CERTIFICATE:
  case SSL_R_SSLV3_ALERT_CERTIFICATE_EXPIRED:
  case SSL_R_TLSV13_ALERT_CERTIFICATE_REQUIRED:
    return true;
  default:
    return false;
  }
}

/// Catches at start-up what would otherwise fail on every connection.
status check_own_certificate(SSL_CTX* context, const credentials& files) {
  const openssl_ptr<X509_STORE_CTX, X509_STORE_CTX_free> check{X509_STORE_CTX_new()};
  STACK_OF(X509)* chain = nullptr;
  SSL_CTX_get0_chain_certs(context, &chain);
  if (X509_STORE_CTX_init(check.get(), SSL_CTX_get_cert_store(context),
                          SSL_CTX_get0_certificate(context), chain) == 1 &&
      X509_verify_cert(check.get()) == 1)
    return {};
  ERR_clear_error();
  return fail(errc::unauthenticated, "the credentials' {} is not valid under {}: {}",
              files.certificate_file(), files.authority_file(),
              X509_verify_cert_error_string(X509_STORE_CTX_get_error(check.get())));
}

} // namespace

result<tls_context> tls_context::load(const credentials& files) {
  for (const auto& path : {files.authority_file(), files.certificate_file(), files.key_file()})
    if (::access(path.c_str(), R_OK) != 0)
      return fail(errc::unauthenticated,
                  "cannot read the credentials file {}: {}; copy the cluster's credentials there, "
                  "or name their folder in TOWPATH_CREDENTIALS",
                  path, describe_errno(errno));
  tls_context loaded;
  loaded.context_ = {SSL_CTX_new(TLS_method()), SSL_CTX_free};
  auto* context = loaded.context_.get();
  const auto unusable = [](const std::string& path) {
    return fail(errc::unauthenticated, "cannot use the credentials file {}: {}", path,
                take_openssl_error());
  };
  if (context == nullptr)
    return fail(errc::internal, "cannot start TLS: {}", take_openssl_error());
  // An encrypted key is an error, not a prompt.
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return 0; });
  if (SSL_CTX_load_verify_file(context, files.authority_file().c_str()) != 1)
    return unusable(files.authority_file());
  if (SSL_CTX_use_certificate_chain_file(context, files.certificate_file().c_str()) != 1)
    return unusable(files.certificate_file());
  if (SSL_CTX_use_PrivateKey_file(context, files.key_file().c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(context) != 1)
    return unusable(files.key_file());
  TOWPATH_CHECK(check_own_certificate(context, files));
  SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
  SSL_CTX_set_num_tickets(context, 0);
  // Everything on top has its own framing, so a bare close is a peer that has gone.
  SSL_CTX_set_options(context, SSL_OP_IGNORE_UNEXPECTED_EOF);
  return loaded;
}

task<result<tls_stream>> tls_stream::establish(const tls_context& context, int socket, side which,
                                               const waiter& waits) {
  tls_stream made;
  made.session_ = {SSL_new(context.context_.get()), SSL_free};
  auto* session = made.session_.get();
  auto* writer = session != nullptr && SSL_set_rfd(session, socket) == 1
                     ? BIO_new(quiet_socket_writer())
                     : nullptr;
  if (writer == nullptr)
    co_return fail(errc::internal, "cannot start TLS: {}", take_openssl_error());
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  BIO_set_data(writer, reinterpret_cast<void*>(std::intptr_t{socket}));
  BIO_set_init(writer, 1);
  SSL_set0_wbio(session, writer);
  if (which == side::client)
    SSL_set_connect_state(session);
  else
    SSL_set_accept_state(session);
  for (;;) {
    ERR_clear_error();
    TOWPATH_CO_TRY(step, made.outcome_of(SSL_do_handshake(session)));
    if (step == progress::done)
      co_return std::move(made);
    TOWPATH_CO_CHECK(co_await waits.until_ready(socket, step == progress::needs_write));
  }
}

result<std::size_t> tls_stream::read(std::span<std::byte> into) {
  ERR_clear_error();
  std::size_t count = 0;
  TOWPATH_CHECK(outcome_of(SSL_read_ex(session_.get(), into.data(), into.size(), &count)));
  return count;
}

result<std::size_t> tls_stream::write(std::span<const std::byte> from) {
  ERR_clear_error();
  std::size_t count = 0;
  TOWPATH_CHECK(outcome_of(SSL_write_ex(session_.get(), from.data(), from.size(), &count)));
  return count;
}

bool tls_stream::has_buffered() const {
  return SSL_pending(session_.get()) > 0;
}

result<tls_stream::progress> tls_stream::outcome_of(int returned) {
  switch (SSL_get_error(session_.get(), returned)) {
  case SSL_ERROR_NONE:
    return progress::done;
  case SSL_ERROR_WANT_READ:
    return progress::needs_read;
  case SSL_ERROR_WANT_WRITE:
    return progress::needs_write;
  case SSL_ERROR_SSL:
    if (is_about_certificates(ERR_GET_REASON(ERR_peek_error())))
      return fail(errc::unauthenticated, "the two sides have different credentials ({})",
                  take_openssl_error());
    return fail(errc::protocol, "the peer does not speak Towpath's TLS ({})", take_openssl_error());
  default:
    ERR_clear_error();
    return fail(errc::peer_lost, "the peer closed the connection");
  }
}

} // namespace towpath
