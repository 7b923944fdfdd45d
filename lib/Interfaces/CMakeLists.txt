quant_peft_library(QuantPeftInterfaces
  Bufferization.cpp
  Shapes.cpp
  Tiling.cpp
  LINK QuantPeftToLinalg)
