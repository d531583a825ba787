#include <towpath/cli/bench/plain_storage.hpp>

#include <towpath/cli/bench/measure.hpp>
#include <towpath/cli/pattern.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/os/thread_pool.hpp>
#include <towpath/kv/tiers/s3/s3_client.hpp>
#include <towpath/transports/shared_file.hpp>

#include <algorithm>
#include <cstring>

#include <fcntl.h>

namespace towpath::cli {
namespace {

constexpr unsigned disk_threads = 16;
constexpr unsigned s3_threads = 16;

/// Memory like a node's arena, and the threads that move its blocks.
class block_mover : public plain_storage {
public:
  block_mover(shared_file memory, std::uint64_t block_bytes, unsigned threads)
      : memory_(std::move(memory)), block_bytes_(block_bytes), pool_(threads) {
    pattern{1}.fill({reinterpret_cast<std::uint64_t*>(memory_.data()), memory_.size() / 8});
  }

protected:
  std::uint64_t bytes() const { return memory_.size(); }

  status for_each_block(const std::function<status(std::size_t, std::span<std::byte>)>& work) {
    return pool_.try_each(memory_.size() / block_bytes_, [&](std::size_t at) {
      return work(at, {memory_.data() + at * block_bytes_, block_bytes_});
    });
  }

private:
  shared_file memory_;
  std::uint64_t block_bytes_;
  thread_pool pool_;
};

class direct_io final : public block_mover {
public:
  direct_io(shared_file memory, std::uint64_t block_bytes, unique_fd file, bool direct)
      : block_mover(std::move(memory), block_bytes, disk_threads), file_(std::move(file)),
        direct_(direct) {}

  std::string name() const override { return direct_ ? "plain direct I/O" : "plain buffered I/O"; }

  result<double> time_write() override {
    // Two halves in turn, as the tier has two sets of blocks.
    half_ = 1 - half_;
    return time_each(1, [this]() -> status {
      TOWPATH_CHECK(move_all(::pwrite));
      return ::fdatasync(file_.get()) == 0 ? status{} : fail_errno(errc::io, "fdatasync failed");
    });
  }

  result<double> time_read() override {
    half_ = 1 - half_;
    return time_each(1, [this] { return move_all(::pread); });
  }

private:
  template <class Call>
  status move_all(Call call) {
    return for_each_block([&](std::size_t at, std::span<std::byte> block) {
      const auto offset = static_cast<off_t>(half_ * bytes() + at * block.size());
      return call(file_.get(), block.data(), block.size(), offset) == std::ssize(block)
                 ? status{}
                 : fail_errno(errc::io, "plain I/O failed");
    });
  }

  unique_fd file_;
  bool direct_;
  std::uint64_t half_ = 0;
};

class requests final : public block_mover {
public:
  requests(shared_file memory, std::uint64_t block_bytes, std::unique_ptr<kv::s3::s3_client> client,
           std::string prefix)
      : block_mover(std::move(memory), block_bytes, s3_threads), client_(std::move(client)),
        prefix_(std::move(prefix)) {}

  ~requests() override { static_cast<void>(delete_all()); }

  std::string name() const override { return "plain parallel requests"; }

  result<double> time_write() override {
    TOWPATH_CHECK(delete_all());
    return time_each(1, [this] {
      return for_each_block([this](std::size_t at, std::span<std::byte> block) {
        return client_->send({"PUT", key_of(at), {}, block});
      });
    });
  }

  result<double> time_read() override {
    return time_each(1, [this] {
      return for_each_block([this](std::size_t at, std::span<std::byte> block) {
        const auto receive = [block](std::uint64_t position, std::span<const std::byte> bytes) {
          const bool fits = position + bytes.size() <= block.size();
          std::copy_n(bytes.data(), fits ? bytes.size() : 0, block.data() + position);
          return fits;
        };
        return client_->send({.key = key_of(at), .receive = receive});
      });
    });
  }

private:
  std::string key_of(std::size_t block) const { return fmt::format("{}plain/{}", prefix_, block); }

  status delete_all() {
    return for_each_block([this](std::size_t at, std::span<std::byte>) {
      return client_->send({"DELETE", key_of(at)});
    });
  }

  std::unique_ptr<kv::s3::s3_client> client_;
  std::string prefix_;
};

result<shared_file> make_memory(std::uint64_t bytes) {
  return shared_file::create("towpath-bench", bytes, shared_file::mode::resident);
}

} // namespace

result<std::unique_ptr<plain_storage>> plain_direct_io(const std::string& path, std::uint64_t bytes,
                                                       std::uint64_t block_bytes) {
  TOWPATH_TRY(memory, make_memory(bytes));
  unique_fd file{::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600)};
  if (!file ||
      (::fallocate(file.get(), 0, 0, static_cast<off_t>(2 * bytes)) != 0 && errno != EOPNOTSUPP))
    return fail_errno(errc::io, "cannot make the benchmark's file");
  const bool direct = ::fcntl(file.get(), F_SETFL, O_DIRECT) == 0;
  return std::unique_ptr<plain_storage>{
      std::make_unique<direct_io>(std::move(memory), block_bytes, std::move(file), direct)};
}

result<std::unique_ptr<plain_storage>>
plain_requests(const s3_settings& settings, std::uint64_t bytes, std::uint64_t block_bytes) {
  TOWPATH_TRY(where, kv::s3::find_target(settings));
  TOWPATH_TRY(client, kv::s3::s3_client::create(where));
  TOWPATH_TRY(memory, make_memory(bytes));
  return std::unique_ptr<plain_storage>{
      std::make_unique<requests>(std::move(memory), block_bytes, std::move(client), where.prefix)};
}

} // namespace towpath::cli
