cmake_minimum_required(VERSION 3.16)
project(rkqat_runner CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(RKNN_API "" CACHE PATH "Rockchip's librknn_api folder, which holds include/ and aarch64/")
option(POSTPROCESS_ONLY "Build only what needs no librknnrt" OFF)

find_package(OpenCV REQUIRED core imgproc imgcodecs)
find_package(nlohmann_json REQUIRED)

add_library(postprocess STATIC manifest.cpp postprocess.cpp)
target_include_directories(postprocess PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(postprocess PUBLIC ${OpenCV_LIBS} nlohmann_json::nlohmann_json)

if(NOT POSTPROCESS_ONLY)
  find_path(RKNN_INCLUDE rknn_api.h HINTS ${RKNN_API}/include)
  find_library(RKNN_LIBRARY rknnrt HINTS ${RKNN_API}/${CMAKE_SYSTEM_PROCESSOR} ${RKNN_API}/armhf)
  if(NOT RKNN_INCLUDE OR NOT RKNN_LIBRARY)
    message(FATAL_ERROR "rknn_api.h or librknnrt.so was not found. Give -DRKNN_API=FOLDER, the "
                        "rknpu2/runtime/Linux/librknn_api of Rockchip's rknn-toolkit2 repository.")
  endif()
  add_executable(detect main.cpp npu.cpp)
  target_include_directories(detect PRIVATE ${RKNN_INCLUDE})
  target_link_libraries(detect PRIVATE postprocess ${RKNN_LIBRARY})
endif()
