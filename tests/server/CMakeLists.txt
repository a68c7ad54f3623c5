# Tests of the parts of the server.
add_subdirectory(weights)

gemvd_test(batching_test
  SOURCES batching/dispatcher_test.cc batching/inbox_test.cc batching/policy_test.cc
  LIBRARIES gemvd_batching
  LABEL threads)
gemvd_test(telemetry_test SOURCES telemetry/telemetry_test.cc LIBRARIES gemvd_metrics_server)
add_subdirectory(rpc)
