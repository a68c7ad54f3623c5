// Slows an upload while the device is busy with Gemv calls. At full speed an upload keeps three
// cores busy for milliseconds at a time, and calls wait behind it. Flow control passes the pauses
// on to the uploader.
//
// Not thread-safe. Time is passed in.

#ifndef GEMVD_SERVER_RPC_UPLOAD_PACER_H_
#define GEMVD_SERVER_RPC_UPLOAD_PACER_H_

#include <cstdint>

#include <absl/time/time.h>

namespace gemvd {

class UploadPacer {
 public:
  // Shorter pauses are saved up, as a sleep cannot time them.
  static constexpr absl::Duration kShortestPause = absl::Milliseconds(1);
  // So that no rate or chunk can hold up a shutdown for long.
  static constexpr absl::Duration kLongestPause = absl::Seconds(1);

  // A batch's time is known only at its end, so up to this much counts for later chunks.
  static constexpr absl::Duration kLongestBatch = absl::Seconds(1);

  struct Reading {
    absl::Time now;
    // Of all batches that have ended.
    absl::Duration compute_time;
  };

  // A device that is never idle holds the upload to this rate, and an idle one does not slow it.
  UploadPacer(uint64_t busy_bytes_per_second, Reading start)
      : busy_bytes_per_second_(busy_bytes_per_second), last_(start) {}

  absl::Duration PauseAfter(uint64_t chunk_bytes, Reading reading);

 private:
  const uint64_t busy_bytes_per_second_;
  Reading last_;
  absl::Duration uncounted_;
  absl::Duration owed_;
};

}  // namespace gemvd

#endif  // GEMVD_SERVER_RPC_UPLOAD_PACER_H_
