gemvd_library(gemvd_staffing SOURCES staffing.cc thread_group.cc PUBLIC Threads::Threads)
gemvd_library(gemvd_upload_pacer SOURCES upload_pacer.cc PUBLIC absl::time)

gemvd_library(gemvd_transport
  SOURCES address.cc hang_up.cc transport.cc
  PUBLIC gemvd_nvfp4 absl::time
  PRIVATE absl::cleanup gemvd_staffing gRPC::grpc++)

gemvd_library(gemvd_gemv_codec
  SOURCES field_reader.cc gemv_decoder.cc gemv_reply.cc gemv_request.cc
  PUBLIC gemvd_weights absl::inlined_vector protobuf::libprotobuf)

gemvd_proto_library(gemvd_health_messages standard/health.proto)
gemvd_proto_library(gemvd_reflection_messages standard/reflection.proto)

gemvd_library(gemvd_rpc
  SOURCES gemv_call.cc gemv_task.cc health.cc library_logs.cc management_call.cc messages.cc
          reflection.cc router.cc service_call.cc stream_gemv_call.cc tls.cc tokens.cc
          upload_call.cc weight_messages.cc
  PUBLIC gemvd_batching gemvd_gemv_codec gemvd_server_base gemvd_transport
  PRIVATE gemvd_health_messages gemvd_messages gemvd_reflection_messages gemvd_upload_pacer
          gRPC::grpc++ OpenSSL::SSL)
target_compile_definitions(gemvd_rpc PUBLIC GEMVD_VERSION="${PROJECT_VERSION}")
if(TARGET absl::log)
  target_link_libraries(gemvd_rpc
    PRIVATE absl::log_globals absl::log_initialize absl::log_sink_registry)
endif()
