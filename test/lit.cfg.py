import os
import platform
import sys

import lit.formats

config.name = "quant-peft"
config.test_format = lit.formats.ShTest()
config.suffixes = [".c", ".mlir"]
config.excludes = ["Inputs", "emulator", "fuzz", "golden", "models", "python"]
config.test_source_root = os.path.dirname(__file__)
config.environment["PATH"] = os.pathsep.join([*config.tool_dirs, config.environment["PATH"]])
config.available_features.add(platform.machine())
host = "mlir-opt"
if config.asan_library:
    host = f"env LD_PRELOAD={config.asan_library} {host}"
    config.environment["ASAN_OPTIONS"] = os.environ.get("ASAN_OPTIONS", "")
to_llvm = (
    "--convert-linalg-to-loops --expand-strided-metadata --lower-affine --convert-scf-to-cf "
    "--convert-to-llvm --reconcile-unrealized-casts"
)
runner_flags = "--entry-point-result=void --shared-libs=%runner_utils,%c_runner_utils"
config.substitutions += [
    ("%bufferize", "mlir-opt --one-shot-bufferize=bufferize-function-boundaries"),
    ("%models", os.path.join(config.test_source_root, "models")),
    ("%host_opt", f"{host} --load-dialect-plugin=%plugin --load-pass-plugin=%plugin"),
    ("%run_buffers", f"mlir-opt {to_llvm} | mlir-runner {runner_flags}"),
    ("%plugin", os.path.join(config.library_dir, "QuantPeftPlugin.so")),
    ("%python", sys.executable),
    ("%c_runner_utils", os.path.join(config.llvm_library_dir, "libmlir_c_runner_utils.so")),
    ("%runner_utils", os.path.join(config.llvm_library_dir, "libmlir_runner_utils.so")),
]
