// Stands in for libcuda, as far as cupy.RawKernel uses it. Launches go to a Python callback.

#include <cstring>

extern "C" {

using LaunchHook = int (*)(const char* name, unsigned blocks, unsigned threads, void* stream,
                           void** arguments);
LaunchHook launch_hook;

constexpr int kInvalidImage = 200;

int cuModuleLoadData(void** module, const void* image) {
  *module = &launch_hook;
  return std::memcmp(image, "\177ELF", 4) == 0 ? 0 : kInvalidImage;
}

int cuModuleUnload(void*) { return 0; }

int cuModuleGetFunction(void** function, void*, const char* name) {
  *function = strdup(name);
  return 0;
}

int cuLaunchKernel(void* function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
                   unsigned, unsigned, void* stream, void** arguments, void**) {
  return launch_hook(static_cast<const char*>(function), blocks, threads, stream, arguments);
}

int cuGetErrorName(int, const char** text) {
  *text = "MOCK_DRIVER_ERROR";
  return 0;
}

int cuGetErrorString(int error, const char** text) { return cuGetErrorName(error, text); }

// These replace functions of CuPy's own runtime module, whose last argument is Cython's.

int current_device;

int mock_getDevice(int) { return current_device; }
int mock_getDeviceCount(int) { return 2; }

int mock_deviceGetAttribute(int attribute, int, int) {
  constexpr int kComputeCapabilityMajor = 75;
  return attribute == kComputeCapabilityMajor ? 9 : 0;
}

}  // extern "C"
