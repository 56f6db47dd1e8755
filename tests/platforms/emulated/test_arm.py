"""What is particular to 64-bit Arm."""

import pytest

from test_any_system import assert_tests_ran


@pytest.mark.parametrize("processor", ["cortex-a72", "cortex-a76"], ids=["without dot products", "with them"])
def test_the_kernel_tests_pass(run, processor):
    assert_tests_ran(run("cpu_test", "--gtest_brief=1", variables={"QEMU_CPU": processor}, timeout=3000))
