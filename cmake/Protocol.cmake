# Finds gRPC, Protobuf and OpenSSL, and turns .proto files into libraries.

# Protobuf 22 and later must be found by its own config file; Debian 12's has none.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE REQUIRED)
endif()
find_package(gRPC CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)

# All the generated code, for tools that read sources without building them.
add_custom_target(gemvd_generated)

# gemvd_proto_library(NAME FILE [GRPC]): the messages of FILE, a path below the current folder, or
# with GRPC its services. The header is included as, for example, "gemv/v1/gemv.pb.h".
function(gemvd_proto_library name file)
  cmake_parse_arguments(arg "GRPC" "" "" ${ARGN})
  string(REGEX REPLACE "\\.proto$" "" stem ${CMAKE_CURRENT_BINARY_DIR}/${file})
  if(arg_GRPC)
    set(outputs ${stem}.grpc.pb.cc ${stem}.grpc.pb.h)
    set(generator --grpc_out=. --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>)
    set(runtime gRPC::grpc++)
  else()
    set(outputs ${stem}.pb.cc ${stem}.pb.h)
    set(generator --cpp_out=.)
  endif()
  add_custom_command(
    OUTPUT ${outputs}
    COMMAND protobuf::protoc ${generator} --proto_path=${CMAKE_CURRENT_SOURCE_DIR} ${file}
    DEPENDS ${file}
    VERBATIM)
  gemvd_library(${name} SOURCES ${outputs} PUBLIC protobuf::libprotobuf ${runtime})
  add_custom_target(${name}_generated DEPENDS ${outputs})
  add_dependencies(${name} ${name}_generated)
  add_dependencies(gemvd_generated ${name}_generated)
  target_include_directories(${name} SYSTEM PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
endfunction()
