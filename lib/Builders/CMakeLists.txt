quant_peft_library(QuantPeftBuilders
  Codes.cpp
  ExtentProduct.cpp
  InverseErf.cpp
  ScalarBuilder.cpp
  TensorBuilder.cpp
  LINK QuantPeftExecDialect)
