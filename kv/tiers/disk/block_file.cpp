#include <towpath/kv/tiers/disk/block_file.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>

#include <algorithm>
#include <numeric>

namespace towpath::kv::disk {
namespace {

// Header pages come in runs, so that recovery reads few pieces, and in proportion, so that few are
// spare.
constexpr std::uint64_t max_header_pages_at_once = 64;
constexpr std::uint64_t header_page_growth = 16;

constexpr std::size_t pages_per_read = 1024;

// Large blocks keep their natural alignment where they can, which stripes and virtual disks reward.
constexpr std::uint64_t min_aligned_pages = 64;

bool is_reserved(std::uint64_t page) {
  return page == 0 || page == map_page_of(page);
}

/// One operation for each run of adjacent pages. `images` are in the order of `pages`.
std::vector<file_operation> operations_for(std::span<const std::uint64_t> pages,
                                           std::span<page_image> images) {
  std::vector<file_operation> operations;
  for (std::size_t at = 0, end = 0; at < pages.size(); at = end) {
    for (end = at + 1; end < pages.size() && pages[end] == pages[end - 1] + 1;)
      ++end;
    operations.push_back(
        {pages[at] * page_size, std::as_writable_bytes(images.subspan(at, end - at))});
  }
  return operations;
}

/// A page that cannot be read holds whatever arrived, and its checksums decide.
std::vector<page_image> read_pages(disk_file& file, std::span<const std::uint64_t> pages) {
  std::vector<page_image> images(pages.size());
  auto operations = operations_for(pages, images);
  file.run(file_direction::read, operations);
  return images;
}

} // namespace

std::vector<block_file::found_header> block_file::recover() {
  const auto old_pages = std::min(file_->size(), wanted_bytes_) / page_size;
  grow();
  images_[0] = std::make_unique<page_image>(make_label());
  if (pages_ != 0 &&
      (old_pages == 0 || read_pages(*file_, std::array{0UL})[0].bytes != images_[0]->bytes))
    dirty_.insert(0);

  const auto mapped = read_maps(std::min(old_pages, pages_));
  std::vector<found_header> found;
  for (std::size_t at = 0; at < mapped.size(); at += pages_per_read)
    read_headers(std::span{mapped}.subspan(at, std::min(pages_per_read, mapped.size() - at)),
                 found);
  std::ranges::sort(found, std::greater{}, [](const auto& each) { return each.header.sequence; });
  std::erase_if(found, [&](const found_header& each) {
    const auto size = header_bytes(each.header.space, each.header.runs.size());
    const auto in_old_part = [old_pages](const page_run& run) {
      return std::uint64_t{run.first} + run.count <= old_pages;
    };
    if (std::ranges::all_of(each.header.runs, in_old_part) && take_runs(each.header.runs))
      return false;
    wipe({each.position, size});
    return true;
  });
  return found;
}

/// Takes in what the file has beyond the pages in use.
void block_file::grow() {
  const auto pages = file_->resize(wanted_bytes_) / page_size;
  const std::lock_guard lock{mutex_};
  if (pages_ == 0 && pages != 0 && images_.contains(0))
    dirty_.insert(0);
  while (pages_ < pages) {
    const auto map = map_page_of(pages_);
    const auto end =
        is_reserved(pages_) ? pages_ + 1 : std::min(pages, round_up(pages_, pages_per_group));
    if (pages_ == map) {
      images_[map] = std::make_unique<page_image>();
    } else if (pages_ != 0) {
      free_pages_.release({pages_, end - pages_});
      usable_pages_ += end - pages_;
    }
    pages_ = end;
  }
}

std::vector<std::uint64_t> block_file::read_maps(std::uint64_t pages) {
  std::vector<std::uint64_t> maps;
  for (auto map = map_page_of(0); map < pages; map = map_page_of(map + pages_per_group))
    maps.push_back(map);
  const auto images = read_pages(*file_, maps);
  std::vector<std::uint64_t> mapped;
  for (std::size_t group = 0; group < maps.size(); ++group)
    for (std::size_t at = 0; at < page_size; ++at)
      for (auto bits = std::to_integer<unsigned>(images[group].bytes[at]); bits != 0;
           bits &= bits - 1) {
        const auto page = group * pages_per_group + at * 8 + std::countr_zero(bits);

        if (page < pages && !is_reserved(page))
          mapped.push_back(page);
        // The map is rebuilt from the pages that turn out to hold headers.
        dirty_.insert(maps[group]);
      }
  return mapped;
}

void block_file::read_headers(std::span<const std::uint64_t> pages,
                              std::vector<found_header>& found) {
  const auto images = read_pages(*file_, pages);
  for (std::size_t index = 0; index < pages.size(); ++index) {
    const auto page = pages[index];
    const std::span bytes{images[index].bytes};
    for (std::size_t at = 0, size = 0; at < page_size; at += size) {
      auto header = decode_header(bytes.subspan(at), page * page_size + at);
      size = header ? header_bytes(header->space, header->runs.size()) : header_alignment;
      if (!header)
        continue;
      if (!images_.contains(page)) {
        free_pages_.take_exactly({page, 1});
        add_header_page(page);
        mark_in_map(page, true);
      }
      free_slots_.take_exactly({page * page_size + at, size});
      std::ranges::copy(bytes.subspan(at, size), &images_[page]->bytes[at]);
      found.push_back({page * page_size + at, std::move(*header)});
    }
  }
}

bool block_file::take_runs(const std::vector<page_run>& runs) {
  for (std::size_t at = 0; at < runs.size(); ++at)
    if (!free_pages_.take_exactly({runs[at].first, runs[at].count})) {
      release_runs(std::span{runs}.first(at));
      return false;
    }
  return true;
}

void block_file::release_runs(std::span<const page_run> runs) {
  for (const auto& run : runs)
    free_pages_.release({run.first, run.count});
}

std::uint64_t block_file::capacity() const {
  const std::lock_guard lock{mutex_};
  // One page is for the headers that do not fill theirs.
  return (usable_pages_ - std::min<std::uint64_t>(usable_pages_, 1)) * page_size;
}

std::optional<block_file::placement> block_file::reserve(const block_space& space) {
  const std::lock_guard lock{mutex_};
  auto missing = divide_up(space.block_bytes, page_size);
  if (missing > free_pages_.free_bytes())
    return std::nullopt;
  placement made;
  while (missing != 0 && header_bytes(space, made.runs.size() + 1) <= page_size) {
    const auto alignment = std::gcd(missing, huge_page_size / page_size);
    const auto aligned = alignment >= min_aligned_pages
                             ? free_pages_.allocate_aligned(missing, alignment)
                             : std::nullopt;
    const auto run = aligned ? *aligned : free_pages_.allocate_up_to(missing);
    made.runs.push_back(
        {static_cast<std::uint32_t>(run.offset), static_cast<std::uint32_t>(run.size)});
    missing -= run.size;
  }
  const auto slot = missing == 0 ? take_slot(header_bytes(space, made.runs.size())) : std::nullopt;
  if (!slot) {
    release_runs(made.runs);
    return std::nullopt;
  }
  made.slot = *slot;
  return made;
}

std::optional<range> block_file::take_slot(std::uint64_t bytes) {
  if (const auto slot = free_slots_.allocate(bytes); slot || free_pages_.free_bytes() == 0)
    return slot;
  const auto wanted = std::min({images_.size() / header_page_growth, max_header_pages_at_once,
                                free_pages_.free_bytes() / pages_per_read});
  const auto run = free_pages_.allocate_up_to(wanted + 1);
  for (auto page = run.offset; page < run.offset + run.size; ++page)
    add_header_page(page);
  return free_slots_.allocate(bytes);
}

void block_file::add_header_page(std::uint64_t page) {
  images_[page] = std::make_unique<page_image>();
  free_slots_.release({page * page_size, page_size});
}

void block_file::cancel(const placement& reserved) {
  const std::lock_guard lock{mutex_};
  release_runs(reserved.runs);
  wipe(reserved.slot);
}

void block_file::publish(std::uint64_t position, const block_header& header) {
  const auto bytes = encode_header(header, position);
  const auto page = position / page_size;
  const std::lock_guard lock{mutex_};
  std::ranges::copy(bytes, &images_.at(page)->bytes[position % page_size]);
  dirty_.insert(page);
  mark_in_map(page, true);
}

std::optional<block_header> block_file::decode_at(std::uint64_t position) const {
  const auto image = images_.find(position / page_size);
  if (image == images_.end())
    return std::nullopt;
  return decode_header(std::span{image->second->bytes}.subspan(position % page_size), position);
}

std::optional<block_header> block_file::header_at(std::uint64_t position) const {
  const std::lock_guard lock{mutex_};
  return decode_at(position);
}

void block_file::erase(std::uint64_t position) {
  const std::lock_guard lock{mutex_};
  if (const auto header = decode_at(position)) {
    release_runs(header->runs);
    wipe({position, header_bytes(header->space, header->runs.size())});
  }
}

void block_file::wipe(range slot) {
  const auto page = slot.offset / page_size;
  std::fill_n(&images_.at(page)->bytes[slot.offset % page_size], slot.size, std::byte{});
  dirty_.insert(page);
  free_slots_.release(slot);
}

void block_file::mark_in_map(std::uint64_t page, bool has_headers) {
  auto& bits = images_.at(map_page_of(page))->bytes[page % pages_per_group / 8];
  const auto bit = std::byte{1} << page % 8;
  const auto changed = has_headers ? bits | bit : bits & ~bit;
  if (std::exchange(bits, changed) != changed)
    dirty_.insert(map_page_of(page));
}

void block_file::retire_if_empty(std::uint64_t page) {
  if (dirty_.contains(page) || !free_slots_.take_exactly({page * page_size, page_size}))
    return;
  images_.erase(page);
  mark_in_map(page, false);
  free_pages_.release({page, 1});
}

status block_file::sync(bool through_device_cache) {
  const std::lock_guard syncing{sync_mutex_};
  if (pages_ < wanted_bytes_ / page_size)
    grow();
  std::unique_lock lock{mutex_};
  const std::vector<std::uint64_t> pages(dirty_.begin(), dirty_.end());
  std::vector<page_image> images;
  images.reserve(pages.size());
  for (const auto page : pages)
    images.push_back(*images_.at(page));
  auto operations = operations_for(pages, images);
  dirty_.clear();
  lock.unlock();
  file_->run(file_direction::write, operations);
  lock.lock();
  if (const auto failed = std::ranges::find_if(operations, &file_operation::failure);
      failed != operations.end()) {
    dirty_.insert(pages.begin(), pages.end());
    return fail(errc::io, "cannot write to {}: {}", quote(file_->name()),
                describe_errno(failed->failure));
  }
  for (const auto page : pages)
    retire_if_empty(page);
  lock.unlock();
  return through_device_cache ? file_->flush() : status{};
}

} // namespace towpath::kv::disk
