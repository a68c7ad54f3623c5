// One version of a weight as a look at the store found it: its file, and the updates behind that.
//
// Each object serves one thread at a time, and reads its rows through once at most: by OpenRows or
// by Verify. ABORTED means that a compaction or a replacement has since removed a file that it
// needs, and that the caller should look again.

#ifndef GEMVD_SERVER_WEIGHTS_STORED_WEIGHT_H_
#define GEMVD_SERVER_WEIGHTS_STORED_WEIGHT_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "kernels/backend.h"
#include "server/weights/row_requests.h"
#include "server/weights/update_file.h"
#include "server/weights/update_log.h"
#include "server/weights/weight.h"
#include "server/weights/weight_file.h"

namespace gemvd {

// The place in the store that a version came from.
struct Origin {
  std::string id;
  // Of the weight's file.
  FileStamp stamp;
  Revision revision;
  // Its key is empty if the weight's file alone has this version.
  UpdateFileId last_update;

  friend bool operator==(const Origin&, const Origin&) = default;
};

// All the rows of a version, in order. It holds the updated ones in memory.
class RowStream {
 public:
  // As Backend::Load takes it: empty unless the weight has a bias or removed rows.
  std::span<const float> bias() const { return bias_; }

  // A RowReader. Removed rows read as zeros.
  absl::Status Read(MutableBytes codes, MutableBytes scales);

 private:
  friend class StoredWeight;

  explicit RowStream(WeightReader& file) : file_(file) {}

  WeightReader& file_;
  RowChanges changes_;
  std::vector<float> bias_;
  uint64_t next_row_ = 0;
};

class StoredWeight {
 public:
  // `log` is null for a file that takes no updates. Otherwise `end` came from its Follow.
  StoredWeight(std::unique_ptr<WeightReader> file, UpdateFiles files,
               std::shared_ptr<UpdateLog> log, UpdateLog::End end);

  const WeightInfo& info() const { return info_; }
  const Origin& origin() const { return origin_; }
  WeightReader& file() const { return *file_; }
  const UpdateFiles& update_files() const { return files_; }

  bool takes_updates() const { return log_ != nullptr; }
  // Oldest first. They last as long as this object.
  std::vector<const UpdateSummary*> updates() const;
  uint64_t load_cost_of_updates() const { return end_.load_cost; }
  // As in UpdateLog, for a weight that takes updates.
  absl::StatusOr<uint32_t> CountRemovedAfter(const UpdateFields& update) const;

  // This object must outlive the stream.
  absl::StatusOr<RowStream> OpenRows();

  // Reads everything and discards it.
  absl::Status Verify();

  // Reads a valid range. It does not check what comes from the weight's file, which only the whole
  // file can show.
  absl::StatusOr<StoredRows> ReadRange(const RowRange& range) const;

  // Whether any update has followed `earlier`. If so, ChangesSince is worth trying.
  bool MayFollow(const Revision& earlier) const;

  // What turns `earlier` into this version, in a form that Backend::Update takes, and at the cost
  // of the updates between them. Nothing if there is no such run of updates, or it cannot be read.
  std::optional<RowChanges> ChangesSince(const Revision& earlier) const;

 private:
  absl::StatusOr<RowChanges> MergeUpdates(uint32_t first_row, uint32_t end_row) const;
  Revision InThisChain(const Revision& earlier) const;

  const std::unique_ptr<WeightReader> file_;
  const UpdateFiles files_;
  const std::shared_ptr<UpdateLog> log_;
  const UpdateLog::End end_;
  const Origin origin_;
  WeightInfo info_;
};

}  // namespace gemvd

#endif  // GEMVD_SERVER_WEIGHTS_STORED_WEIGHT_H_
