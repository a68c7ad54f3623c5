// One request on its way through the dispatcher.
//
// The submitter derives from Job, adding whatever keeps the weight, the vectors and the results
// alive. From submission until Finish, it must neither change nor destroy the job.

#ifndef GEMVD_SERVER_BATCHING_JOB_H_
#define GEMVD_SERVER_BATCHING_JOB_H_

#include <chrono>
#include <list>

#include <absl/container/inlined_vector.h>
#include <absl/status/status.h>

#include "kernels/backend.h"
#include "server/batching/byte_budget.h"

namespace gemvd {

using Clock = std::chrono::steady_clock;
inline constexpr Clock::time_point kNever = Clock::time_point::max();

class Job {
 public:
  Job() = default;
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  virtual ~Job() = default;

  // Called once for each submission that was accepted, with no lock held, by whichever thread ended
  // the job: a lane's, the timer's, or one inside a call of the dispatcher. It must be quick, so
  // leave the reply to a transport thread. Nothing uses the job any more, so this may destroy it.
  virtual void Finish(absl::Status status) = 0;

  // At least one, all of the same weight. The dispatcher may reorder them.
  absl::InlinedVector<Product, 1> products;
  // No product is launched from this time on.
  Clock::time_point deadline = kNever;
  Reservation reservation;

 private:
  friend class BatchQueue;
  friend class Dispatcher;
  friend class Inbox;

  struct Posted {
    Clock::time_point time;
    Job* link = nullptr;
  };

  struct Progress {
    Clock::time_point arrival;
    size_t launched = 0;
    size_t running = 0;
    bool queued = false;
    std::list<Job*>::iterator place;
    absl::Status status;
  };

  Posted posted_;
  Progress progress_;
};

}  // namespace gemvd

#endif  // GEMVD_SERVER_BATCHING_JOB_H_
