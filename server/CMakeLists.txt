# gemvd, the server.
add_subdirectory(base)
add_subdirectory(rpc)
add_subdirectory(telemetry)
add_subdirectory(batching)
add_subdirectory(weights)

gemvd_library(gemvd_server
  SOURCES security.cc server.cc watched_files.cc
  PUBLIC gemvd_metrics_server gemvd_rpc
  PRIVATE absl::cleanup)

add_executable(gemvd flags.cc main.cc)
target_link_libraries(gemvd
  PRIVATE gemvd_devices gemvd_process_tuning gemvd_server
          absl::flags absl::flags_parse absl::flags_reflection)
