#include <towpath/transports/shm/handshake.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/version.hpp>
#include <towpath/transports/shm/frame_pipe.hpp>

#include <fcntl.h>

namespace towpath::shm {
namespace {

constexpr std::uint32_t magic = 0x6d735754; // "TWsm"

// Covers these packets and the layout of the rings.
constexpr std::uint32_t version = 1;

status read_preamble(wire_reader& read) {
  std::uint32_t their_magic = 0;
  std::uint32_t their_version = 0;
  read(their_magic, their_version);
  if (!read.ok() || their_magic != magic)
    return fail(errc::protocol, "the peer does not speak Towpath's shm protocol");
  return check_version("shm", their_version, version);
}

} // namespace

status send_hello(int socket, const std::string& secret) {
  wire_writer write;
  write(magic, version, secret);
  return send_packet(socket, write.take());
}

result<std::string> read_hello(const packet& received) {
  wire_reader read{received.bytes};
  TOWPATH_CHECK(read_preamble(read));
  std::string secret;
  read(secret);
  if (!read.complete())
    return fail(errc::protocol, "the peer's hello is malformed");
  return secret;
}

void send_refusal(int socket, const error& reason) {
  wire_writer write;
  write(magic, version, reason.code, reason.message, incarnation{});
  static_cast<void>(send_packet(socket, write.take()));
}

status send_acceptance(int socket, const shared_file& rings, const arena* exported) {
  std::vector<int> descriptors{rings.descriptor()};
  if (exported != nullptr) {
    descriptors.push_back(exported->bytes().descriptor());
    descriptors.push_back(exported->guards().descriptor());
  }
  wire_writer write;
  write(magic, version, errc{}, std::string{},
        exported != nullptr ? exported->id() : incarnation{});
  return send_packet(socket, write.take(), descriptors);
}

result<acceptance> read_answer(packet received, bool keep_file) {
  wire_reader read{received.bytes};
  TOWPATH_CHECK(read_preamble(read));
  error refusal;
  incarnation owner{};
  read(refusal.code, refusal.message, owner);
  if (read.complete() && refusal.code != errc{})
    return refusal;
  auto& descriptors = received.descriptors;
  if (!read.complete() || (descriptors.size() != 1 && descriptors.size() != 3))
    return fail(errc::protocol, "the peer's answer is malformed");
  TOWPATH_TRY(rings, shared_file::attach(std::move(descriptors[0]), true));
  if (rings.size() != frame_pipe::shared_bytes)
    return fail(errc::protocol, "the peer's frame rings have the wrong size");
  if (descriptors.size() == 1)
    return acceptance{std::move(rings)};
  unique_fd file{keep_file ? ::fcntl(descriptors[1].get(), F_DUPFD_CLOEXEC, 0) : -1};
  if (keep_file && !file)
    return fail_errno(errc::io, "cannot keep the peer's shared memory open");
  TOWPATH_TRY(remote, arena::attach(owner, std::move(descriptors[1]), std::move(descriptors[2])));
  return acceptance{std::move(rings), std::move(remote), std::move(file)};
}

} // namespace towpath::shm
