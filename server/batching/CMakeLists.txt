gemvd_library(gemvd_batching
  SOURCES batch_queue.cc byte_budget.cc dispatcher.cc
  PUBLIC gemvd_backend gemvd_telemetry absl::inlined_vector Threads::Threads
  PRIVATE gemvd_server_base)
