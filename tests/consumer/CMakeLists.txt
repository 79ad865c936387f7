# Someone else's project, which the tests build against an installation.
cmake_minimum_required(VERSION 3.22)
project(consumer C)
find_package(requant 0.1 REQUIRED)
add_executable(consumer main.c)
target_link_libraries(consumer requant::requant)
