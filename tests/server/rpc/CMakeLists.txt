gemvd_test(server_test
  SOURCES server_calls_test.cc server_lifecycle_test.cc
  LIBRARIES gemvd_health_messages gemvd_server gemvd_stubs)
gemvd_test(staffing_test
  SOURCES attendance_test.cc staffing_test.cc thread_group_test.cc
  LIBRARIES gemvd_staffing
  LABEL threads)
gemvd_test(upload_pacer_test SOURCES upload_pacer_test.cc LIBRARIES gemvd_upload_pacer)
gemvd_test(transport_test
  SOURCES hang_up_test.cc own_events_test.cc transport_test.cc
  LIBRARIES gemvd_stubs gemvd_transport gRPC::grpc++)
