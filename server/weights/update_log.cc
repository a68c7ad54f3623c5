#include "server/weights/update_log.h"

#include "base/status_macros.h"

namespace gemvd {

absl::StatusOr<UpdateLog::End> UpdateLog::Follow() {
  const MutexLock lock(mutex_);
  if (!updates_.empty()) {
    ASSIGN_OR_RETURN(const bool has_last, files_.Holds(end_.last_update));
    lacks_a_file_ |= !has_last;
  }
  if (lacks_a_file_) return absl::AbortedError("an update's file is gone");
  while (true) {
    absl::StatusOr<UpdateSummary> next = files_.ReadNext(end_.revision);
    if (absl::IsNotFound(next.status())) return end_;
    RETURN_IF_ERROR(next.status());
    const UpdateSummary& update = updates_.emplace_back(*std::move(next));
    end_ = {.revision = update.result,
            .updates = updates_.size(),
            .load_cost = end_.load_cost + LoadCostOf(update.file.stamp.size),
            .last_update = update.file};
    MarkRemoved(update);
  }
}

void UpdateLog::NoteMissingFile() {
  const MutexLock lock(mutex_);
  lacks_a_file_ = true;
}

std::vector<const UpdateSummary*> UpdateLog::First(size_t count) const {
  std::vector<const UpdateSummary*> first(count);
  const MutexLock lock(mutex_);
  for (size_t i = 0; i < count; ++i) first[i] = &updates_[i];
  return first;
}

void UpdateLog::MarkRemoved(const UpdateSummary& update) {
  if (!is_removed_) return;
  is_removed_->resize(update.result.m);
  for (const uint32_t row : update.rows) (*is_removed_)[row] = false;
  for (const uint32_t row : update.remove) (*is_removed_)[row] = true;
}

absl::StatusOr<uint32_t> UpdateLog::CountRemovedAfter(const UpdateFields& update,
                                                      const WeightReader& file) {
  const MutexLock lock(mutex_);
  uint32_t count = end_.revision.removed_rows;
  if (count == 0 || (update.rows.empty() && update.remove.empty())) {
    return count + update.remove.size();
  }
  if (!is_removed_) {
    ASSIGN_OR_RETURN(const std::vector<uint32_t> removed, file.ReadRemoved());
    is_removed_.emplace(base_.m);
    for (const uint32_t row : removed) (*is_removed_)[row] = true;
    for (const UpdateSummary& earlier : updates_) MarkRemoved(earlier);
  }
  const std::vector<bool>& is_removed = *is_removed_;
  for (const uint32_t row : update.rows) count -= is_removed[row] ? 1 : 0;
  for (const uint32_t row : update.remove) count += is_removed[row] ? 0 : 1;
  return count;
}

}  // namespace gemvd
