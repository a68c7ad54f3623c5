// The files of a weight's updates, which docs/store.md describes:
//
//   frame around a gemv.store.v1.UpdateHeader | rows | rows to remove | A | SFA | bias
//
// They form a chain. The weight's file holds the key of the first, and each the key of the next:
//
//   ID.weight --key 1--> ID.<key 1>.update --key 2--> ID.<key 2>.update --key 3--> no such file
//
// Keys are random, so no file left over from another history can ever join a chain.

#ifndef GEMVD_SERVER_WEIGHTS_UPDATE_FILE_H_
#define GEMVD_SERVER_WEIGHTS_UPDATE_FILE_H_

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "base/checksum.h"
#include "server/weights/disk.h"
#include "server/weights/file_header.h"
#include "server/weights/row_requests.h"

namespace gemvd {

inline constexpr std::string_view kUpdateSuffix = ".update";

// `stem` is the path of the weight's file without its suffix.
std::string UpdatePath(const std::string& stem, const std::string& key);

// One point in a weight's chain: all about the weight that an update can change.
struct Revision {
  std::string version;
  // Empty for a file of format 1.
  std::string next_update;
  uint32_t m = 0;
  uint32_t removed_rows = 0;

  friend bool operator==(const Revision&, const Revision&) = default;
};

// The file of one update. After a restore, its key may name another.
struct UpdateFileId {
  std::string key;
  FileStamp stamp;

  friend bool operator==(const UpdateFileId&, const UpdateFileId&) = default;
};

// An update without the values that it writes.
struct UpdateSummary {
  UpdateFileId file;
  uint32_t written = 0;
  // Empty if it appends.
  std::vector<uint32_t> rows;
  std::vector<uint32_t> remove;
  Checksum values_checksum = {};
  Revision result;

  // Where the i-th of the written rows goes.
  uint32_t RowOf(uint32_t i) const { return rows.empty() ? result.m - written + i : rows[i]; }
};

// What a run of updates comes to: the last thing that happened to each row.
struct RowChanges {
  // In rising order, with their values.
  std::vector<uint32_t> rows;
  std::vector<uint8_t> codes;
  std::vector<uint8_t> scales;
  // Empty if the weight has none.
  std::vector<float> bias;
  // In rising order, and none of them in `rows`.
  std::vector<uint32_t> remove;
};

// Reads and writes the updates of one weight. A thread-safe value, which the disk must outlive. A
// missing file gives NOT_FOUND, and a damaged one DATA_LOSS.
class UpdateFiles {
 public:
  UpdateFiles(const Disk& disk, std::string stem, const FileHeader& weight)
      : disk_(disk),
        stem_(std::move(stem)),
        id_(weight.id),
        row_({.m = 1, .k = weight.shape.k}),
        has_bias_(weight.has_bias) {}

  std::string PathOf(const std::string& key) const { return UpdatePath(stem_, key); }
  absl::StatusOr<bool> Exists(const std::string& key) const { return disk_.Exists(PathOf(key)); }
  absl::StatusOr<bool> Holds(const UpdateFileId& file) const {
    return disk_.Holds(PathOf(file.key), file.stamp);
  }

  // Fills a new file with a valid update of `before`, whose `remove` rises, and makes it durable.
  // `removed_rows` is the weight's count after it.
  absl::StatusOr<Revision> Write(File& file, const Revision& before, const UpdateFields& update,
                                 uint32_t removed_rows) const;

  // The update that follows `before`. Checks all but its values.
  absl::StatusOr<UpdateSummary> ReadNext(const Revision& before) const;

  // What `updates`, oldest first, do to the rows from `first_row` up to `end_row`. It reads only
  // the files that have the last word on one of those.
  absl::StatusOr<RowChanges> Merge(std::span<const UpdateSummary* const> updates,
                                   uint32_t first_row, uint32_t end_row) const;

 private:
  uint64_t ValueBytes(uint32_t rows) const;
  absl::StatusOr<UpdateSummary> ReadSummary(const File& file, const Revision& before) const;
  absl::Status ReadValues(const File& file, const UpdateSummary& update,
                          std::vector<uint8_t>& values) const;

  const Disk& disk_;
  std::string stem_;
  std::string id_;
  Shape row_;
  bool has_bias_;
};

}  // namespace gemvd

#endif  // GEMVD_SERVER_WEIGHTS_UPDATE_FILE_H_
