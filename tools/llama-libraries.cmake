# Read by llama.cpp's build inside the llama-cpp-python package. The tests use only its libraries, and the programs' shared
# code would take as long again to compile.
set(LLAMA_BUILD_COMMON OFF)
