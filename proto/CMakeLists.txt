gemvd_proto_library(gemvd_messages gemv/v1/gemv.proto)
gemvd_proto_library(gemvd_stubs gemv/v1/gemv.proto GRPC)
target_link_libraries(gemvd_stubs PUBLIC gemvd_messages)
gemvd_proto_library(gemvd_store_messages gemv/store/v1/header.proto)

add_library(gemvd_process_tuning INTERFACE)
target_include_directories(gemvd_process_tuning INTERFACE ${PROJECT_SOURCE_DIR})
target_link_libraries(gemvd_process_tuning INTERFACE absl::synchronization gRPC::grpc OpenSSL::Crypto)
