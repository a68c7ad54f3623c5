#include "server/rpc/upload_pacer.h"

#include <algorithm>
#include <utility>

namespace gemvd {

absl::Duration UploadPacer::PauseAfter(uint64_t chunk_bytes, Reading reading) {
  const Reading last = std::exchange(last_, reading);
  const absl::Duration elapsed = std::max(reading.now - last.now, absl::Nanoseconds(1));
  uncounted_ = std::min(uncounted_ + reading.compute_time - last.compute_time, kLongestBatch);
  const absl::Duration counted = std::min(uncounted_, elapsed);
  uncounted_ -= counted;
  const double busy = absl::FDivDuration(counted, elapsed);
  owed_ += absl::Seconds(busy * chunk_bytes / busy_bytes_per_second_);
  if (owed_ < kShortestPause) return absl::ZeroDuration();
  return std::min(std::exchange(owed_, {}), kLongestPause);
}

}  // namespace gemvd
