# These are plain C++, so they are built and tested with or without the toolkit.
gemvd_library(gemvd_cuda_plan SOURCES card.cc grouped_plan.cc masks.cc plan.cc PUBLIC gemvd_backend)
gemvd_library(gemvd_result_pool SOURCES result_pool.cc PUBLIC gemvd_nvfp4)

if(NOT CMAKE_CUDA_COMPILER)
  return()
endif()

# A family's target runs on each of its later members, such as sm_103 and sm_121. Thor was sm_101
# before CUDA 13.
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13.0)
  set(blackwell 100f-real 110f-real 120f-real)
elseif(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.9)
  set(blackwell 100f-real 101f-real 120f-real)
else()
  set(blackwell 100a-real 120a-real)
endif()

# "80" includes sm_80's PTX, which the driver translates for any later GPU.
gemvd_cuda_objects(gemvd_cuda_common "80;90a-real;${blackwell}"
                   device/add_slices.cu device/add_slots.cu device/convert.cu device/select.cu)
gemvd_cuda_objects(gemvd_cuda_portable "80;90a-real" device/portable.cu)
gemvd_cuda_objects(gemvd_cuda_hopper "90a-real" device/hopper.cu)
gemvd_cuda_objects(gemvd_cuda_blackwell "90a-real;${blackwell}" device/blackwell.cu)

gemvd_library(gemvd_cuda
  SOURCES cuda_backend.cc feed_forward_trip.cc gpu.cc lane.cc lane_resources.cc round_trip.cc
          runtime.cc schedule.cc selection.cc self_check.cc weight.cc work.cc
  PUBLIC gemvd_backend gemvd_cpu gemvd_cuda_plan gemvd_result_pool CUDA::cudart_static
  PRIVATE gemvd_cuda_common gemvd_cuda_portable gemvd_cuda_hopper gemvd_cuda_blackwell)
target_compile_definitions(gemvd_cuda INTERFACE GEMVD_HAS_CUDA)
