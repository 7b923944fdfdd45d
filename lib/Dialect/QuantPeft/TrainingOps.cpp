//===- TrainingOps.cpp - Schedules ----------------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"

using namespace mlir;
using namespace mlir::quant_peft;

LogicalResult ScheduleOp::verify() {
  double floor = getRestartFloor().convertToDouble();
  if (floor >= 0 && floor <= 1)
    return success();
  return emitOpError("has the restart_floor ") << floor << ", expected 0 to 1";
}
