/* The NVML functions that FBGEMM's CUDA wheel links to, for hosts without NVIDIA's driver. */

#define DRIVER_NOT_LOADED 9
#define WITHOUT_DRIVER(name) \
    int name(void) { return DRIVER_NOT_LOADED; }

WITHOUT_DRIVER(nvmlInit)
WITHOUT_DRIVER(nvmlInit_v2)
WITHOUT_DRIVER(nvmlDeviceGetCount_v2)
WITHOUT_DRIVER(nvmlDeviceGetHandleByIndex_v2)
WITHOUT_DRIVER(nvmlDeviceGetNvLinkRemotePciInfo_v2)
WITHOUT_DRIVER(nvmlDeviceGetNvLinkState)
WITHOUT_DRIVER(nvmlDeviceGetPciInfo_v3)
