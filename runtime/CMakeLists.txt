add_library(QuantPeftRuntime SHARED
  CApi.cpp
  Context.cpp
  CpuContext.cpp
  Cuda/CudaContext.cpp
  Cuda/Device.cpp
  Cuda/Driver.cpp
  Cuda/Staging.cpp
  Cuda/WorkList.cpp
  HostCpu.cpp
  Interruption.cpp
  Language/Adapters.cpp
  Language/Cache.cpp
  Language/Drafter.cpp
  Language/Engine.cpp
  Language/EngineApi.cpp
  Language/Filters.cpp
  Language/Pages.cpp
  Language/Sampler.cpp
  Language/Scheduling.cpp
  Language/Signature.cpp
  Language/Stack.cpp
  Language/Step.cpp
  Language/Texts.cpp
  LocalMemory.cpp
  Module.cpp
  SharedObject.cpp
  ThreadPool.cpp
  XlaHandler.cpp)
target_link_libraries(QuantPeftRuntime PRIVATE
  QuantPeftSupport QuantPeftXXHash Threads::Threads ${CMAKE_DL_LIBS}
  $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
set_target_properties(QuantPeftRuntime PROPERTIES CXX_VISIBILITY_PRESET hidden)
quant_peft_declare_layer(QuantPeftRuntime QuantPeftSupport)
quant_peft_export(QuantPeftRuntime Runtime)
