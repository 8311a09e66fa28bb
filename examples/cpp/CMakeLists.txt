cmake_minimum_required(VERSION 3.14)
project(layer LANGUAGES CXX)

find_package(tilewright 0.1 REQUIRED)

add_executable(layer layer.cpp)
target_compile_features(layer PRIVATE cxx_std_17)
target_link_libraries(layer PRIVATE tilewright::tilewright)
