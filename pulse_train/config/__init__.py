"""The options of every command. This package imports nothing heavy, so `--help` is quick.

An option is one dataclass field (`options`), which is a flag, a YAML key and a keyword argument at
once. The fields come in groups, and a command's config inherits from the groups that it takes
(`runs`, `commands`). A run reads its config through `resolved`.
"""
