#include <towpath/kv/tiers/disk/gds_file.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/core/os/thread_pool.hpp>
#include <towpath/core/text.hpp>

namespace towpath::kv::disk {
namespace {

class gds_file final : public disk_file {
public:
  gds_file(std::unique_ptr<disk_file> plain, std::unique_ptr<gpu::direct_file> direct,
           unsigned threads)
      : plain_(std::move(plain)), direct_(std::move(direct)), threads_(threads) {}

  const std::string& name() const override { return plain_->name(); }
  std::uint64_t size() const override { return plain_->size(); }
  std::uint64_t resize(std::uint64_t bytes) override { return plain_->resize(bytes); }
  status flush() override { return plain_->flush(); }

  void run(file_direction direction, std::span<file_operation> operations) override {
    // A pool can have thousands of files, so they share their threads.
    parallel_for(operations.size(), threads_, [&](std::size_t at) {
      operations[at].failure = run_directly(*direct_, direction, operations[at]);
    });
  }

private:
  /// It owns the descriptor, and so ends last.
  std::unique_ptr<disk_file> plain_;
  std::unique_ptr<gpu::direct_file> direct_;
  unsigned threads_;
};

} // namespace

int run_directly(gpu::direct_file& file, file_direction direction, file_operation rest) {
  while (!rest.bytes.empty()) {
    const auto moved = direction == file_direction::write ? file.write(rest.bytes, rest.offset)
                                                          : file.read(rest.bytes, rest.offset);
    if (moved > 0)
      rest = {rest.offset + moved, rest.bytes.subspan(moved)};
    else if (moved != -EINTR)
      return moved == 0 ? ENODATA : static_cast<int>(-moved);
  }
  return 0;
}

result<std::unique_ptr<disk_file>> make_gds_file(std::string name, unique_fd file, bool direct,
                                                 unsigned threads) {
  TOWPATH_TRY(way, gpu::open({device_kind::cuda}));
  const int descriptor = file.get();
  auto plain = make_disk_file(std::move(name), std::move(file), false, direct);
  auto opened = way->hardware().open_file(descriptor);
  if (!opened)
    return about(quote(plain->name()), opened.error());
  return std::unique_ptr<disk_file>{
      std::make_unique<gds_file>(std::move(plain), std::move(*opened), threads)};
}

} // namespace towpath::kv::disk
