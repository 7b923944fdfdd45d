quant_peft_library(QuantPeftTransforms
  BindWeights.cpp
  Inline.cpp
  LayerSelection.cpp
  NamePattern.cpp
  NameSignature.cpp
  Plan/Arena.cpp
  Plan/AssignBuffers.cpp
  Plan/FormKernels.cpp
  Plan/Fusion.cpp
  Plan/KernelOps.cpp
  Plan/Normalize.cpp
  Plan/OutlineGlobals.cpp
  Plan/PackLayers.cpp
  Quantize.cpp
  Raise.cpp
  VerifyStage.cpp
  LINK QuantPeftWeights)
