// SPDX-License-Identifier: MIT
// New files that get their final names only when all of them are complete and on disk.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <deque>

#include "paths.hpp"

namespace checkpoint {

/// Unless `commit` succeeds, its destructor removes all that it made. It never replaces a file.
class Output {
 public:
  /// Makes `folder` if it is missing, but not the folders above it.
  explicit Output(fs::path folder) : folder_(std::move(folder)) {
    std::error_code error;
    made_folder_ = fs::create_directory(folder_, error);
    if (error) refuse(folder_, "cannot make this folder: " + error.message());
  }
  Output(const Output&) = delete;
  Output& operator=(const Output&) = delete;

  ~Output() {
    files_.clear();  // removing takes descriptors, which may have run out
    std::error_code ignored;
    if (!staging_.empty()) fs::remove_all(staging_, ignored);
    if (committed_) return;
    for (std::size_t i = 0; i < named_; ++i) fs::remove(folder_ / names_[i], ignored);
    if (made_folder_) fs::remove(folder_, ignored);
  }

  const fs::path& folder() const { return folder_; }
  bool has(const std::string& name) const { return taken_.contains(name); }

  /// The file lives as long as this does.
  const File& add(const std::string& name) {
    check_plain_name(folder_, name);
    if (is_taken(folder_ / name)) refuse(folder_ / name, "it exists already. Choose another output folder");
    if (!taken_.insert(name).second) refuse(folder_ / name, "two files would have this name");
    if (staging_.empty()) {
      std::string pattern = folder_ / ".partial-XXXXXX";
      if (::mkdtemp(pattern.data()) == nullptr) fail_to("write in", folder_);
      staging_ = pattern;
    }
    names_.push_back(name);
    return files_.emplace_back(File::create(staged(names_.size() - 1)));
  }

  void commit() {
    for (const File& file : files_) file.sync();
    for (; named_ < names_.size(); ++named_) give_name(staged(named_), folder_ / names_[named_]);
    File::open(folder_).sync();
    if (made_folder_) File::open(folder_ / "..").sync();
    committed_ = true;
  }

 private:
  fs::path staged(std::size_t number) const { return staging_ / (std::to_string(number) + ".partial"); }

  /// NFS cannot rename without replacing, but a hard link does the same there.
  static void give_name(const fs::path& from, const fs::path& to) {
    if (::renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_NOREPLACE) == 0) return;
    if ((errno != EINVAL && errno != ENOSYS) || ::link(from.c_str(), to.c_str()) != 0) fail_to("create", to);
  }

  fs::path folder_;
  fs::path staging_;
  std::vector<std::string> names_;
  std::set<std::string> taken_;
  std::deque<File> files_;
  std::size_t named_ = 0;
  bool made_folder_ = false;
  bool committed_ = false;
};

}  // namespace checkpoint
