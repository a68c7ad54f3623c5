#include "server/rpc/upload_pacer.h"

#include <algorithm>
#include <utility>

namespace gemvd {

absl::Duration UploadPacer::PauseAfter(uint64_t chunk_bytes, Reading reading) {
  const Reading last = std::exchange(last_, reading);
  const absl::Duration elapsed = std::max(reading.now - last.now, absl::Nanoseconds(1));
  const double busy =
      std::min(absl::FDivDuration(reading.compute_time - last.compute_time, elapsed), 1.0);
  owed_ += absl::Seconds(busy * chunk_bytes / busy_bytes_per_second_);
  if (owed_ < kShortestPause) return absl::ZeroDuration();
  return std::min(std::exchange(owed_, {}), kLongestPause);
}

}  // namespace gemvd
