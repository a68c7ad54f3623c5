gemvd_test(cuda_plan_test SOURCES card_test.cc grouped_plan_test.cc masks_test.cc plan_test.cc
           LIBRARIES gemvd_cuda_plan)
gemvd_test(result_pool_test SOURCES result_pool_test.cc LIBRARIES gemvd_result_pool LABEL threads)

if(NOT TARGET gemvd_cuda)
  return()
endif()

target_link_libraries(gemvd_backend_fixture PUBLIC gemvd_cuda)
gemvd_test(cuda_test SOURCES cuda_test.cc LIBRARIES gemvd_cuda)

gemvd_cuda_objects(gemvd_fault_kernel 80 fault_injector.cu)
set_target_properties(gemvd_fault_kernel PROPERTIES POSITION_INDEPENDENT_CODE ON)
add_library(gemvd_fault_injector MODULE)
target_link_libraries(gemvd_fault_injector PRIVATE gemvd_fault_kernel CUDA::cudart_static)
set_target_properties(gemvd_fault_injector PROPERTIES
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
