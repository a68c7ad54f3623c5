// What this server has read of the chain of updates behind one weight file, so that a look at the
// weight costs only the updates that are new. Files never change, so nothing here goes stale.
//
// Thread-safe. It only grows, and its summaries last as long as it does.

#ifndef GEMVD_SERVER_WEIGHTS_UPDATE_LOG_H_
#define GEMVD_SERVER_WEIGHTS_UPDATE_LOG_H_

#include <cstdint>
#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "base/mutex.h"
#include "server/weights/row_requests.h"
#include "server/weights/update_file.h"
#include "server/weights/weight_file.h"

namespace gemvd {

// What an update's file adds to a load, in bytes of rows that take as long: its size, and an
// allowance for opening it. That also covers the disk space lost to rounding.
inline uint64_t LoadCostOf(uint64_t file_bytes) { return file_bytes + (32 << 10); }

class UpdateLog {
 public:
  struct End {
    Revision revision;
    size_t updates = 0;
    // The sum of their LoadCostOf.
    uint64_t load_cost = 0;
    // Its key is empty if there are none.
    UpdateFileId last_update;
  };

  // `base` is the revision that the weight's file holds.
  UpdateLog(UpdateFiles files, const Revision& base)
      : files_(std::move(files)), base_(base), end_{.revision = base} {}

  const Revision& base() const { return base_; }

  // Reads on to the end of the chain. ABORTED if a file that it had read is gone, as after a
  // compaction or a restore; the log is then of no more use.
  absl::StatusOr<End> Follow();

  // Makes Follow give ABORTED.
  void NoteMissingFile();

  std::vector<const UpdateSummary*> First(size_t count) const;

  // How many rows would be removed after a valid `update`, whose `remove` has no repeats, at the
  // log's end. The caller keeps the chain from growing meanwhile.
  absl::StatusOr<uint32_t> CountRemovedAfter(const UpdateFields& update, const WeightReader& file);

 private:
  void MarkRemoved(const UpdateSummary& update) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const UpdateFiles files_;
  const Revision base_;

  mutable Mutex mutex_;
  std::deque<UpdateSummary> updates_ ABSL_GUARDED_BY(mutex_);
  End end_ ABSL_GUARDED_BY(mutex_);
  bool lacks_a_file_ ABSL_GUARDED_BY(mutex_) = false;
  // By row, at the log's end. Made when CountRemovedAfter first needs it.
  std::optional<std::vector<bool>> is_removed_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gemvd

#endif  // GEMVD_SERVER_WEIGHTS_UPDATE_LOG_H_
