quant_peft_library(QuantPeftCAPI
  Compiler.cpp
  Dialect.cpp
  LINK QuantPeftPipelines)
