"""A pytest plugin: the options that choose which tests run, and on which device."""

from pathlib import Path

# What --device runs when no files are named. These need only the package and its `test` extra, and no network.
DEVICE_SUITES = {
    *(
        "arrays",
        "attention_bounds",
        "attention_masks",
        "bf16",
        "bool_bytes",
        "calls",
        "donation",
        "dot_products",
        "fault_finding",
        "fusion",
        "gpu_architectures",
        "grouped_attention",
    ),
    *("inlining", "kernels", "numerics", "onnx_attention", "onnx_dynamic", "onnx_operators"),
    *("ort", "onnx_containers", "onnx_contrib", "onnx_ml", "selection_and_loops", "onnx_opsets"),
    *("onnx_suite", "quantized_operators", "random_graphs", "runtime", "scalar_operations", "small_types"),
    *(
        "complex_functions",
        "linear_algebra",
        "stablehlo_text",
        "state",
        "submits",
        "tuning",
        "unused_rows",
        "weak_devices",
        "working_memory",
    ),
}


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked slow")
    parser.addoption("--device", metavar="URI", help="run only the tests that take a device, and on this one")
    parser.addoption("--no-validation", action="store_true", help="do without the validation layer and spirv-val")


def pytest_ignore_collect(collection_path, config):
    """Pytest does not ask about the files and folders that are named on the command line."""
    if config.getoption("--device") and collection_path.parent == Path(__file__).parent:
        return collection_path.stem.removeprefix("test_") not in DEVICE_SUITES
    return None


def is_wanted(item, config):
    if item.get_closest_marker("slow") and not config.getoption("--all"):
        return False
    uri = config.getoption("--device")
    # The given device stands in for the test device that has the name of its driver.
    return not uri or (hasattr(item, "callspec") and item.callspec.params.get("device") == uri.split(":")[0])


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item, config)])
    items[:] = [item for item in items if is_wanted(item, config)]
