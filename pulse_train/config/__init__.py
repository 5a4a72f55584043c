"""One typed config behind flags, YAML files and the Python API. Imports nothing heavy."""
