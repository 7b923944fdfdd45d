import os
import platform
import sys

import lit.formats

config.name = "quant-peft"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.excludes = ["Inputs", "emulator", "golden", "models", "python"]
config.test_source_root = os.path.dirname(__file__)
config.environment["PATH"] = os.pathsep.join([*config.tool_dirs, config.environment["PATH"]])
config.available_features.add(platform.machine())
config.substitutions += [
    ("%models", os.path.join(config.test_source_root, "models")),
    ("%python", sys.executable),
    ("%runner_utils", os.path.join(config.llvm_library_dir, "libmlir_runner_utils.so")),
]
