pytest_plugins = ["opvary.plugin"]
