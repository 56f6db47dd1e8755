def pytest_addoption(parser):
    parser.addoption("--platform", help="the one that the programs were built for, such as windows-x86_64")
    parser.addoption("--built", metavar="FOLDER", help="their build folder, or an unpacked archive")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --all")
    config.addinivalue_line("markers", "devices: on the tests of modules whose models these borrow")
