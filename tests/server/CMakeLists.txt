# Tests of the parts of the server, and of the whole in one process.
add_subdirectory(weights)

gemvd_test(scheduling_test
  SOURCES scheduling/dispatcher_test.cc scheduling/policy_test.cc
          scheduling/fairness_test.cc scheduling/submission_list_test.cc
  LIBRARIES gemvd_scheduling
  LABEL threads)
gemvd_test(engine_test
  SOURCES engine/admission_test.cc engine/engine_test.cc engine/feed_forward_test.cc
          engine/upload_pacer_test.cc
  LIBRARIES gemvd_engine
  LABEL threads)
gemvd_test(telemetry_test SOURCES telemetry/telemetry_test.cc LIBRARIES gemvd_metrics_server)
gemvd_test(grpc_test
  SOURCES grpc/listener_test.cc grpc/local_completions_test.cc grpc/transport_test.cc
  LIBRARIES gemvd_grpc gemvd_stubs)
gemvd_test(poller_scaler_test
  SOURCES grpc/poller_scaler_test.cc
  LIBRARIES gemvd_poller_scaler
  LABEL threads)
gemvd_test(decoder_test SOURCES frontends/decoder_test.cc LIBRARIES gemvd_gemv_codec)
gemvd_test(shm_test SOURCES frontends/polling_test.cc frontends/shm_test.cc LIBRARIES gemvd_shm)
gemvd_test(server_test
  SOURCES server_calls_test.cc server_lifecycle_test.cc
  LIBRARIES gemvd_health_messages gemvd_server gemvd_stubs)

add_test(NAME Layering COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/check_layering.py)
